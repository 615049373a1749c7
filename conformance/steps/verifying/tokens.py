"""What a token must not see: padding, a later token, or another packed sequence."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import product

import numpy as np

from conformance.frameworks.trial import CannotRun, Outcome, Path
from conformance.judge import judge
from conformance.judge.norms import Length
from conformance.results.finding import Place
from conformance.steps.draft import Draft, restated
from conformance.steps.verifying.bench import SINGLE, Bench, by_design, wrong
from conformance.steps.verifying.layout import (
    IGNORED,
    Arrays,
    inputs_of,
    is_label,
    micro_batches,
    name_of,
    padding_of,
    sequences,
)
from conformance.tensors.tensor import Array, from_array

Predictions = list[tuple[Arrays, Path, Array]]  # a micro-batch, its tokens, and where they predict the next

_MORE_PADDING = 3
_DOCUMENTS = re.compile(r"(doc|document|segment|seq|sequence)_?(ids?|idx)$")


def _parts(bench: Bench) -> list[Arrays]:
    return [part for part in micro_batches(bench.runner.loop.batches[0], bench.eager.passes) if part]


def padding(bench: Bench, draft: Draft) -> None:
    padded = [(part, where) for part in _parts(bench) if (where := padding_of(part)) is not None]
    if not any(bench.runner.gathered(bool(padded))):
        raise CannotRun("no row of the first batch is padded at its end")
    trial = bench.still[0]
    try:
        outcome = bench.run(
            replace(trial, edits={k: x for each in padded for k, x in _longer(*each).items()})
        )
    except CannotRun:  # the rows are as long as the model allows
        if not (edits := {path: x for each in padded for path, x in _shorter(*each).items()}):
            raise
        outcome = bench.run(replace(trial, edits=edits))
    if wrong(rows := bench.judged_still(outcome)) and outcome.is_random:
        raise CannotRun("the step draws random numbers for each position")
    draft.rows += rows
    if wrong(rows):
        counted = bench.run(
            replace(trial, surveyed=True, edits={k: x for each in padded for k, x in _longer(*each).items()})
        )
        counts = (
            sum(int((x.targets >= 0).sum()) for x in each.survey.labels) for each in (counted, bench.eager)
        )
        hint = "the model attends to it or pools over it, or the loss is divided by a length that includes it"
        hint = "the labels of padding count in the loss; set them to -100" if len(set(counts)) > 1 else hint
        draft.causes.append(("", f"more padding changes the loss or the gradients: {hint}"))
        draft.notes.append(by_design("padding"))


def _longer(part: Arrays, padded: Array) -> Arrays:
    """More columns, of what each array holds where it is padded."""
    edits = {}
    for path, array in part.items():
        if array.shape[:2] == padded.shape:
            values = array[padded]
            if (values == values[0]).all() or array.dtype.kind not in "iu":
                column = np.broadcast_to(values[0], array[:, -1].shape)
            else:  # of another sequence, or a count
                column = (
                    np.full_like(array[:, -1], IGNORED)
                    if is_label(path) or IGNORED in values
                    else array[:, -1]
                )
            edits[path] = np.concatenate([array, np.repeat(column[:, None], _MORE_PADDING, 1)], 1)
    return edits


def _shorter(part: Arrays, padded: Array) -> Arrays:
    length = int((~padded).sum(1).max()) + 1
    arrays = {path: x for path, x in part.items() if x.shape[:2] == padded.shape}
    is_spare = all(len(np.unique(x[:, length:])) == 1 for path, x in arrays.items() if is_label(path))
    return (
        {path: x[:, :length] for path, x in arrays.items()} if length < padded.shape[1] and is_spare else {}
    )


def causal(bench: Bench, draft: Draft) -> None:
    """The step's own loss tells which array it predicts, and that it predicts it a token ahead."""
    parts = _parts(bench)
    labels = [each.targets for each in bench.eager.survey.labels]
    favoured: dict[str, list[Array]] = defaultdict(list)
    for tap in reversed(bench.still[1].taps):
        favoured[tap.module][:0] = tap.favoured
    predicted = (_predicted(parts, targets) for targets in (labels, *favoured.values()) if targets)
    edits, watched = {}, []
    for part, path, valid in next(filter(None, predicted), None) or _shifted(parts, has_labels=bool(labels)):
        tokens, positions = part[path], np.flatnonzero(valid.any(0))
        # Not on the edge of a block of an even size, inside which attention might look ahead.
        cut = positions[len(positions) // 2 - 1] + 1 if len(positions) > 1 else tokens.shape[1]
        is_later = np.arange(tokens.shape[1]) >= (cut | 1 if (cut | 1) <= positions[-1] else cut)
        edits[path] = _other_tokens(part, tokens, np.broadcast_to(is_later, tokens.shape))
        watched.append(valid & ~is_later)
    why = "the step does not predict the next token of an array in the batch"
    cause = "a token sees a later one, which it is to predict: the causal mask is missing or leaks"
    _require_blind(bench, draft, "causal", edits, watched, why, cause)


def _predicted(parts: list[Arrays], targets: list[Array]) -> Predictions:
    """The array whose next tokens the targets are."""
    flat = np.concatenate([each.ravel() for each in targets])
    for paths, short in product(zip(*map(sequences, parts), strict=False), (0, 1)):
        found, start = [], 0
        for part, path in zip(parts, paths, strict=True):
            rows, length = part[path].shape
            own = flat[start : (start := start + rows * (length - short))]
            if start <= len(flat) and (valid := _follows(part[path], own.reshape(rows, -1))) is not None:
                found.append((part, path, valid))
        if len(found) == len(parts):
            return found
    return []


def _shifted(parts: list[Arrays], *, has_labels: bool) -> Predictions:
    """An array that lies a token behind another. An encoder-decoder makes its own of the labels."""
    found = []
    for part in parts:
        own = sequences(part)
        pairs = [
            (path, _follows(x, y)) for path, x in own.items() for y in own.values() if x.shape == y.shape
        ]
        pairs += [(path, y >= 0) for path, y in own.items() if is_label(path) and has_labels]
        found += [(part, path, valid) for path, valid in pairs if valid is not None][:1]
    return found if len(found) == len(parts) else []


def _follows(tokens: Array, targets: Array) -> Array | None:
    """Where each target is the next token; None if any is not."""
    ahead = targets[:, : tokens.shape[1] - 1]
    valid = ahead >= 0
    if len(np.unique(ahead[valid])) < 2 or (ahead != tokens[:, 1:])[valid].any():
        return None
    return np.pad(valid, ((0, 0), (0, 1)))


def packing(bench: Bench, draft: Draft) -> None:
    edits, watched = {}, []
    for part in _parts(bench):
        tokens, documents = sequences(part).get(path := inputs_of(part)), _documents(part)
        if tokens is None or documents is None or documents.shape != tokens.shape:
            continue
        padded = padding_of(part)
        is_real = np.ones(tokens.shape, bool) if padded is None else ~padded
        edges = np.pad(documents[:, 1:] != documents[:, :-1], ((0, 0), (1, 1)), constant_values=True)
        is_inner = ~(edges[:, 1:] | edges[:, :-1])  # the first and the last token may mark the boundary
        edits[path] = _other_tokens(part, tokens, (documents % 2 == 0) & is_inner)
        watched.append((documents % 2 == 1) & is_real)
    why = "no position_ids, cu_seqlens or document ids in the batch mark several sequences in a row"
    cause = (
        "a token sees another packed sequence: attention or a state crosses the boundary between documents"
    )
    _require_blind(
        bench, draft, "packing", edits if len(watched) == len(_parts(bench)) else {}, watched, why, cause
    )


def _documents(part: Arrays) -> Array | None:
    """Each position's document, counted from 0 in each row."""
    shape = part[inputs_of(part)].shape[:2]
    for path, array in part.items():
        name = name_of(path)
        if array.shape == shape and array.ndim == 2 and re.match("pos(ition)?s?(_ids)?$", name):
            starts = array[:, 1:] <= array[:, :-1]
        elif array.shape == shape and array.ndim == 2 and _DOCUMENTS.match(name):
            starts = array[:, 1:] != array[:, :-1]
        elif name.startswith("cu_seq") and array.ndim == 1 and len(shape) == 2:
            starts = np.isin(np.arange(shape[0] * shape[1]), array).reshape(shape)[:, 1:]
        else:
            continue
        return np.pad(starts.cumsum(1), ((0, 0), (1, 0)))
    return None


def _other_tokens(part: Arrays, tokens: Array, where: Array) -> Array:
    """Rare ones of the batch's own, as the frequent ones may have a meaning: padding, an image, an end."""
    values, counts = np.unique(tokens[tokens >= 0], return_counts=True)
    first, second = np.resize(values[np.argsort(counts, kind="stable")], 2)
    padded = padding_of(part)
    is_free = (tokens >= 0) & where & (True if padded is None or padded.shape != tokens.shape else ~padded)
    return np.where(is_free, np.where(tokens == first, second, first), tokens)


def _require_blind(
    bench: Bench, draft: Draft, check: str, edits: Arrays, watched: list[Array], why: str, cause: str
) -> None:
    """The outputs at the watched positions must not change with the edits, though others do."""
    if not all(bench.runner.gathered(bool(edits) and any(each.any() for each in watched))):
        raise CannotRun(why)
    trial, ground = bench.still
    before, after = (
        _by_position(ground, watched),
        _by_position(bench.run(replace(trial, edits=edits)), watched),
    )
    modules = [name for name in before if name in after]
    if not modules:
        raise CannotRun("no module has an output for each row and position")
    unit = SINGLE if trial.wide else bench.eager.survey.unit
    found = {}
    for name in modules:
        (due, is_watched), (got, _) = before[name], after[name]
        sigma = Length(unit * float(np.linalg.norm(due[is_watched])))
        at = Place("forward", f"output of {name or 'the model'}")
        found[name] = judge(from_array(got[is_watched]), from_array(due[is_watched]), sigma, at).finding()
    last = found[modules[-1]]
    if np.array_equal(before[modules[-1]][0], after[modules[-1]][0]):
        raise CannotRun(why)
    draft.rows.append(restated(last, "agrees" if last.ok else "differs"))
    if not last.ok:
        draft.layer = next(name for name in modules if not found[name].ok)
        draft.causes.append(("", f"{cause}, first seen in the output of {draft.layer or 'the model'}"))
        draft.notes.append(by_design(check))


def _by_position(outcome: Outcome, watched: list[Array]) -> dict[str, tuple[Array, Array]]:
    """Each module's outputs of all micro-batches, and which are watched. In the order of finishing."""
    calls: dict[str, list[Array]] = {}
    for tap in outcome.taps:
        calls[tap.module] = [*calls.pop(tap.module, []), tap.output]
    found = {}
    for name, outputs in calls.items():
        values = np.concatenate([each.ravel() for each in outputs])
        for short in (0, 1):  # the last position has nothing to predict, and may be left out
            masks = [each[:, : each.shape[1] - short] for each in watched]
            is_laid_out = all(
                x.ndim == 1 or (x.ndim == 2 and x.shape[1] in {m.shape[1] for m in masks}) for x in outputs
            )
            if is_laid_out and sum(each.size for each in masks) == len(values):
                found[name] = values, np.concatenate([each.ravel() for each in masks])
    # A flat output may be an expert's, whose tokens are in another order.
    return {name: x for name, x in found.items() if calls[name][0].ndim == 2} or found
