"""What a token must not see: a later token, or another packed sequence."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from conformance.frameworks.trial import CannotRun, Outcome
from conformance.judge import judge
from conformance.judge.norms import Length
from conformance.results.finding import Finding, Place
from conformance.steps.draft import Draft, restated
from conformance.steps.verifying.bench import Bench, by_design
from conformance.steps.verifying.layout import (
    Arrays,
    inputs_of,
    is_label,
    micro_batches,
    padding_of,
    sequences,
)
from conformance.steps.verifying.sequences import Predicted, documents, predicted
from conformance.tensors.tensor import Array, from_array

_CUTS = (0.5, 0.0, 1.0, 0.25, 0.75)  # a leak may be local, so each row is cut at another share of its length
_TURNS = 3  # every third document is watched, while the others change


class _Probe(NamedTuple):
    edits: Arrays
    watched: list[Array]  # for each micro-batch, the positions whose outputs must stay as they are


def causal(bench: Bench, draft: Draft) -> None:
    found = predicted(micro_batches(bench), bench.eager.survey, bench.still().outcome)
    runs = 2 if sum(len(each.valid) for each in found) == 1 else 1
    probes = [_cut(found, islice(cycle(_CUTS), start, None)) for start in range(runs)]
    why = "the step does not predict the next token of an array in the batch"
    cause = "a token sees a later one, which it is to predict: the causal mask is missing or leaks"
    _require_blind(bench, draft, "causal", probes, why, cause)


def _cut(found: list[Predicted], shares: Iterator[float]) -> _Probe:
    probe = _Probe({}, [])
    for part, path, valid, is_transposed in found:
        is_later = np.zeros(valid.shape, bool)
        for row, positions in enumerate(map(np.flatnonzero, valid[:, :-1])):
            if len(positions):
                cut = positions[int(next(shares) * (len(positions) - 1))] + 1
                # Not on the edge of a block of an even size, inside which attention might look ahead.
                is_later[row, cut - 1 if cut % 2 == 0 and cut - 1 > positions[0] else cut :] = True
        watched = valid & ~is_later
        if is_label(path):  # mBART starts its decoder with the last label, which names the language
            is_later[:, :-1] &= part[path][:, 1:] >= 0
            is_later[:, -1] = False
        others = _other_tokens(part, part[path], is_later)
        probe.edits[path] = np.ascontiguousarray(others.T) if is_transposed else others
        probe.watched.append(watched)
    return probe


def packing(bench: Bench, draft: Draft) -> None:
    probes = [_Probe({}, []) for _ in range(_TURNS)]
    for part in micro_batches(bench):
        if (tokens := sequences(part).get(path := inputs_of(part))) is None:
            continue
        if (numbers := documents(part, tokens.shape)) is None:
            numbers = np.zeros(tokens.shape, int)
        edges = np.pad(numbers[:, 1:] != numbers[:, :-1], ((0, 0), (1, 1)), constant_values=True)
        is_real, is_free = ~padding_of(part, tokens.shape), np.ones(tokens.shape, bool)
        for ends in (edges[:, :-1] & is_real, edges[:, 1:] & is_real):
            _, counts = np.unique(tokens[ends], return_counts=True)
            is_free &= ~ends if counts.max(initial=0) > max(ends.sum() / 2, 1) else True  # they may be marks
        is_packed = (numbers * is_real).any(1, keepdims=True)
        for turn, probe in enumerate(probes):
            is_watched = numbers % _TURNS == turn
            probe.edits[path] = _other_tokens(part, tokens, is_free & is_packed & ~is_watched)
            probe.watched.append(is_watched & is_real & is_packed)
    why = "no positions, lengths or document ids in the batch mark several sequences in a row"
    cause = "a token sees another packed sequence: attention or a state crosses the boundary"
    _require_blind(bench, draft, "packing", probes, why, cause)


def _other_tokens(part: Arrays, tokens: Array, where: Array) -> Array:
    """Rare ones of the batch's own, as the frequent ones may have a meaning: padding, an image, an end."""
    values, counts = np.unique(tokens[tokens >= 0], return_counts=True)
    first, second = np.resize(values[np.argsort(counts, kind="stable")], 2)
    is_free = (tokens >= 0) & where & ~padding_of(part, tokens.shape)
    return np.where(is_free, np.where(tokens == first, second, first), tokens)


def _require_blind(
    bench: Bench, draft: Draft, check: str, probes: list[_Probe], why: str, cause: str
) -> None:
    """The last outputs that the edits change must not change at the watched positions."""
    obstacle = why
    for edits, watched in probes:
        if not all(bench.runner.gathered(any(each.any() for each in watched))):
            continue
        ground = bench.still()
        changed = _changed(ground.outcome, bench.varied(ground, edits))
        found = {
            name: _judged(name, pairs, watched, bench.unit_of(ground)) for name, pairs in changed.items()
        }
        if not (rows := {name: row for name, row in found.items() if row}):
            obstacle = "no module has an output for each row and position" if changed else why
            continue
        last = list(rows.values())[-1]
        draft.rows.append(restated(last, "agrees" if last.ok else "differs"))
        if not last.ok and not draft.causes:
            draft.layer, first = next((name, row) for name, row in rows.items() if not row.ok)
            draft.points += [(name, row) for name, row in rows.items() if name]
            draft.blame(f"{cause}, first seen in the {first.tensor}")
            draft.notes.append(by_design(check))
    if not draft.rows:
        raise CannotRun(obstacle)


def _changed(before: Outcome, after: Outcome) -> dict[str | None, list[tuple[Array, Array]]]:
    """The outputs of each module that the edits reach, before and after them. In the order of finishing."""
    calls: dict[str | None, tuple[list[Array], list[Array]]] = {}
    for side, outcome in enumerate((before, after)):
        for tap in outcome.taps:
            calls[tap.module] = calls.pop(tap.module, ([], []))
            calls[tap.module][side].append(tap.output)
    alike = {name: x for name, x in calls.items() if [y.shape for y in x[0]] == [y.shape for y in x[1]]}
    pairs = {name: list(zip(*sides, strict=True)) for name, sides in alike.items()}
    return {name: own for name, own in pairs.items() if not all(np.array_equal(*pair) for pair in own)}


def _judged(
    name: str | None, pairs: list[tuple[Array, Array]], watched: list[Array], unit: float
) -> Finding | None:
    """Under the kindest of the layouts that the outputs may have."""
    at = Place("forward", "logits" if name is None else f"output of {name or 'the model'}")
    findings = []
    # A module may also be called on another array, as for the rejected answers of DPO.
    for calls in (pairs, [pair for pair in pairs if not np.array_equal(*pair)]):
        due, got = (np.concatenate([each.ravel() for each in side]) for side in zip(*calls, strict=True))
        for mask in _layouts([each.shape for each, _ in calls], watched):
            if len(mask) == len(due):
                spread = Length(unit * float(np.linalg.norm(due[mask])))
                findings.append(judge(from_array(got[mask]), from_array(due[mask]), spread, at).finding())
    best = min(findings, key=lambda each: (not each.ok, each.score or 0), default=None)
    is_in_flat_pieces = pairs[0][0].ndim == 1 and len(pairs) > len(watched)  # which may be cut in any way
    return None if best and not best.ok and is_in_flat_pieces else best


def _layouts(shapes: list[tuple[int, ...]], watched: list[Array]) -> Iterator[Array]:
    for short in (0, 1):  # the last position has nothing to predict, and may be left out
        by_row = [each[:, : each.shape[1] - short] for each in watched]
        for masks in (by_row, [each.T for each in by_row]):
            widths = {each.shape[1] for each in masks}
            if all(len(shape) == 1 or (len(shape) == 2 and shape[1] in widths) for shape in shapes):
                yield np.concatenate([each.ravel() for each in masks])
