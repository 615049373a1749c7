"""The `setup` stage: every tensor has a partner, and both start from the same values."""

import msgspec

from conformance.errors import InputError
from conformance.results.finding import stated
from conformance.results.text import some
from conformance.steps.comparing.found_map import free_path, write_found_map
from conformance.steps.comparing.layouts import Unpaired
from conformance.steps.comparing.pairing import Pairing, narrowed
from conformance.steps.draft import Draft, restated
from conformance.steps.recording.stored import Recording
from conformance.tensors.dtypes import is_integer
from conformance.tensors.values import equal, is_zero

_UNMATCHED = "no tensor of the other side starts with its values"
_SIDES = ("reference", "candidate")


def check_setup(reference: Recording, candidate: Recording, pairing: Pairing, draft: Draft) -> None:
    for name, expected in pairing.translate(reference.start).items():
        found, origin = candidate.start.get(name), some(pairing.origins[name])
        if found is None:
            problem = f"the map makes it from {origin}, but the candidate has no such tensor"
        elif found.shape != expected.shape:
            problem = f"has shape {found.shape}, and from {origin} it should be {expected.shape}"
        elif not equal(narrowed(expected, pairing.dtype), narrowed(found, pairing.dtype)):
            problem = f"starts with other values than the reference's {origin}"
        else:
            problem = ""
        draft.rows.append(stated("setup", name, "differs" if problem else "agrees", problem))
    for side, items, others in zip(_SIDES, pairing.open, pairing.open[::-1], strict=True):
        keys = {item.key for item in others}
        for item in filter(_matters, items):
            is_tied = item.key in keys or item.is_constant
            why = "its values do not single out a partner or a layout" if is_tied else _UNMATCHED
            draft.rows.append(stated("setup", item.name, "doubtful", f"open in the {side}: {why}"))
        if idle := [item.name for item in items if not _matters(item)]:
            draft.untested.append(f"counters and constant buffers that only the {side} has: {some(idle)}")
    if all(any(not (item.is_buffer or item.is_constant) for item in items) for items in pairing.open):
        draft.advice.insert(
            0, ("setup", "if each side drew its own weights, start both from the reference's")
        )
    for side, recording in zip(_SIDES, (reference, candidate), strict=True):
        if late := sorted(recording.steps[-1].after.keys() - recording.start.keys()):
            draft.untested.append(f"buffers that the {side} gains during the steps: {some(late)}")
    if ignored := [
        name for side in (reference, candidate) for name in side.start if pairing.name_map.ignores(name)
    ]:
        draft.untested.append(f"what the map ignores: {some(dict.fromkeys(ignored))}")


def blame_unmatched(draft: Draft) -> None:
    """A tensor without a partner may just have an odd layout. But if the loss differs too, start there."""
    if draft.has("differs", "forward"):
        draft.rows = [
            restated(each, "differs") if each.message.endswith(_UNMATCHED) else each for each in draft.rows
        ]


def save_found_map(reference: Recording, candidate: Recording, pairing: Pairing, draft: Draft) -> None:
    path = free_path(candidate.folder)
    idle = [item.name for items in pairing.open for item in items if not _matters(item)]
    idle += [name for name in reference.manifest.ties if name not in candidate.start]
    still_open = [
        f"open in the {side}: {item.name} {list(item.value.shape)}"
        for side, items in zip(_SIDES, pairing.open, strict=True)
        for item in filter(_matters, items)
    ]
    name_map = msgspec.structs.replace(pairing.name_map, ignore=(*pairing.name_map.ignore, *idle))
    try:
        write_found_map(path, name_map, still_open)
    except InputError as error:
        draft.notes.append(str(error))
    if still_open:
        advice = f"add a rule or an `ignore` for what is open to {path}, and pass it as the map"
        draft.advice.append(("setup", advice))


def _matters(item: Unpaired) -> bool:
    if not item.is_buffer:
        return True
    moves = item.signal is not None and not is_zero(item.signal)
    return moves and not is_integer(item.value.dtype)
