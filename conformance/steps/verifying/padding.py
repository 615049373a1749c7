"""More padding must change nothing."""

from dataclasses import replace

import numpy as np

from conformance.frameworks.trial import CannotRun, Outcome, Path
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, Ground, by_design, wrong
from conformance.steps.verifying.layout import IGNORED, Arrays, is_label, is_mask, micro_batches, paddings_of
from conformance.steps.verifying.slopes import judged
from conformance.tensors.tensor import Array

_MORE = 3  # positions
_USES = "the model attends to it or pools over it, or the loss is divided by a length that includes it"


def padding(bench: Bench, draft: Draft) -> None:
    for batch in range(len(bench.runner.loop.batches)):
        parts = micro_batches(bench, batch)
        if any(bench.runner.gathered(any(map(paddings_of, parts)))):
            break
    else:
        raise CannotRun("no row of these batches is padded at its end")
    ground, edits = bench.still(batch), {path: x for part in parts for path, x in _longer(part).items()}
    try:
        outcome = bench.varied(ground, edits)
    except CannotRun as error:
        if not (edits := {path: x for part in parts for path, x in _shorter(part).items()}):
            raise CannotRun(f"the step takes no longer rows ({error})") from None
        outcome = bench.varied(ground, edits)
    if wrong(rows := bench.judged_still(ground, outcome)) and outcome.is_random:
        raise CannotRun("the step draws random numbers for each position")
    if not wrong(rows):
        draft.rows += rows
        return
    surveys = (bench.run(replace(ground.trial, surveyed=True, edits=x)).survey for x in (edits, {}))
    are_labelled = len({sum(int((labels >= 0).sum()) for labels in each.labels) for each in surveys}) > 1
    if not are_labelled and bench.runner.gathered(_library_reads_it(bench, ground, outcome))[0]:
        message = "the library's own model depends on the padding, though it is given the mask"
        draft.doubt("forward", "padding", message, f"{by_design('padding')}, as for SigLIP or FNet")
        return
    draft.rows += rows
    hint = "the labels of padding count in the loss; set them to -100" if are_labelled else _USES
    draft.blame(f"more padding changes the loss or the gradients: {hint}")
    draft.notes.append(by_design("padding"))


def _library_reads_it(bench: Bench, ground: Ground, outcome: Outcome) -> bool:
    """Some architectures are meant to, and no run can tell that from a bug in the library."""
    return any(
        not judged(
            float(np.linalg.norm(got - due)), 0.0, bench.unit_of(ground) * float(np.linalg.norm(due))
        ).ok
        for due, got in zip(ground.outcome.masked, outcome.masked, strict=False)
        if due.shape == got.shape
    )


def _padded_arrays(part: Arrays) -> dict[Path, list[Array]]:
    """Each array that has a padded shape, with the paddings that may be its own."""
    paddings = sorted(paddings_of(part).values(), key=lambda each: -each.sum())
    found = {path: [each for each in paddings if each.shape == x.shape[:2]] for path, x in part.items()}
    return {path: own for path, own in found.items() if own}


def _longer(part: Arrays) -> Arrays:
    edits = {}
    for path, paddings in _padded_arrays(part).items():
        column = np.broadcast_to(_filler(part, path, paddings), part[path][:, -1].shape)
        edits[path] = np.concatenate([part[path], np.repeat(column[:, None], _MORE, 1)], 1)
    return edits


def _filler(part: Arrays, path: Path, paddings: list[Array]) -> Array:
    """What the array holds where it is padded."""
    array, tellers = part[path], paddings_of(part)
    if is_mask(path, array):
        like = next(
            (part[each] for each in (path, *tellers) if each in tellers and part[each].ndim == 2), array
        )
        return np.array(like[0, 0] == 0 and (path in tellers or not array.any()), array.dtype)
    if is_label(path) and array.dtype.kind == "i" and IGNORED in array:
        return np.array(IGNORED, array.dtype)
    for values in (array[padded] for padded in ([tellers[path]] if path in tellers else paddings)):
        if (values == values[0]).all() or array.dtype.kind not in "iu":
            return np.asarray(values[0])
    if is_label(path) and array.dtype.kind == "i":
        return np.array(IGNORED, array.dtype)
    if any(is_mask(each, part[each]) for each in tellers):  # positions, or tokens that a mask hides
        return array[:, -1]
    raise CannotRun("the batch does not show what pads one of its arrays")


def _shorter(part: Arrays) -> Arrays:
    """For rows that are as long as the model allows."""
    edits = {}
    for path, paddings in _padded_arrays(part).items():
        array, length = part[path], max(int((~each).sum(1).max()) for each in paddings) + 1
        if length >= array.shape[1] or (is_label(path) and len(np.unique(array[:, length:])) > 1):
            return {}
        edits[path] = array[:, :length]
    return edits
