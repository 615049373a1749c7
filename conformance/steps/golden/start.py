"""Gives a test the start of its golden steps. A seed does not: other CPUs draw other last bits."""

import math
from collections.abc import Callable, Mapping

from conformance import frameworks
from conformance.frameworks.watcher import outside_params
from conformance.frameworks.writing import WritableTensor, writable_tensors
from conformance.judge.norms import measure
from conformance.results.finding import LIMIT
from conformance.spec.precision import SINGLE
from conformance.steps.comparing.layouts import Unpaired
from conformance.steps.comparing.plan import slots_by_name
from conformance.steps.golden.redrawn import redrawn
from conformance.steps.recording.stored import Recording
from conformance.tensors.arrays import is_array, loaded, real_tensor
from conformance.tensors.name_map import NameMap, apply_map
from conformance.tensors.names import without_wrappers
from conformance.tensors.tensor import LazyTensor, Tensors
from conformance.tensors.values import equal


def start_from(
    golden: Recording, name_map: NameMap, model: object, optimizer: object, *trees: object
) -> list[str]:
    """Writes into the module or the trees, if every stored parameter has a place there.

    Gives the names that were left as they are although the seed was another.
    """
    if loaded("torch"):
        frameworks.torch.generators.set_stored_states(golden.generators, model)
    holders = (model, *trees, outside_params(model, optimizer) if model is not None else None)
    own = without_wrappers(each for holder in holders for each in writable_tensors(holder))
    live = {name: real_tensor(name, each.value) for name, each in own.items()}

    def translated(tensors: Tensors) -> Tensors:
        mapped = apply_map(name_map, tensors).tensors
        return {name: x for name, x in mapped.items() if isinstance(x, LazyTensor)}

    params = translated({name: golden.start[name] for name in golden.manifest.params})
    start = translated(golden.start)
    start = {name: x for name, x in start.items() if name in live and live[name].shape == x.shape}
    if params.keys() - start.keys():
        return []
    # The same values need no writing, and their names may have been swapped.
    if _values(params) == _values({name: live[name] for name in params}):
        start = {name: x for name, x in start.items() if name not in params}
    ends = translated(golden.steps[-1].after)
    moving = {name for name, stored in start.items() if not equal(stored, ends[name])}
    is_reseeded = not all(_is_rounded(start[name], live[name]) for name in moving & params.keys())
    # What stays still may be a table of frequencies, and so a part of the step under test.
    kept = {name for name in start.keys() - moving if not _is_rounded(start[name], live[name])}
    if is_reseeded:
        kept -= redrawn(kept, start, live, params.keys())
    for name in start.keys() - kept:
        own[name].put(start[name])
    _restore_slots(golden, translated, own, getattr(optimizer, "state", None))
    return sorted(kept) if is_reseeded else []


def _is_rounded(stored: LazyTensor, live: LazyTensor) -> bool:
    return measure(stored, live).relative(0) < math.sqrt(SINGLE) / LIMIT


def _restore_slots(
    golden: Recording, translated: Callable[[Tensors], Tensors], own: dict[str, WritableTensor], state: object
) -> None:
    """Of a PyTorch optimizer that took some steps, from other weights, before the recorded ones."""
    if not isinstance(state, Mapping):
        return
    for slot, _, whole in slots_by_name(golden):
        for name, stored in translated(whole).items():
            value = state.get(own[name].value, {}).get(slot) if name in own else None
            if is_array(value) and real_tensor(name, value).shape == stored.shape:
                WritableTensor(value).put(stored)


def _values(tensors: Tensors) -> list[tuple[bool, int, int]]:
    return sorted(Unpaired(name, False, tensor, None).key for name, tensor in tensors.items())
