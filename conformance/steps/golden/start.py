"""Gives a test the start of its golden steps. A seed does not: other CPUs draw other last bits."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conformance.frameworks.trees import leaves
from conformance.frameworks.watcher import outside_params
from conformance.judge.norms import measure
from conformance.results.finding import LIMIT
from conformance.steps.comparing.layouts import Item, equal
from conformance.steps.comparing.plan import slots_by_name
from conformance.steps.comparing.thresholds import SINGLE
from conformance.steps.golden.redrawn import redrawn
from conformance.steps.recording.stored import Recording
from conformance.tensors.arrays import is_array, real_tensor, to_torch
from conformance.tensors.casts import cast
from conformance.tensors.loaded import is_instance
from conformance.tensors.name_map import NameMap, apply_map
from conformance.tensors.names import without_wrappers
from conformance.tensors.tensor import Array, LazyTensor, Tensors


class _Place(NamedTuple):
    value: Any
    put: Callable[[Array], object]


def start_from(
    golden: Recording, name_map: NameMap, model: object, optimizer: object, *trees: object
) -> list[str]:
    """Writes into the module or the trees, if every stored parameter has a place there.

    Gives the names that were left as they are although the seed was another.
    """
    if (torch := sys.modules.get("torch")) and "torch" in golden.generators:
        torch.set_rng_state(torch.tensor(golden.generators["torch"].load()))
    holders = (model, *trees, outside_params(model, optimizer) if model is not None else None)
    places = without_wrappers(each for holder in holders for each in _places(holder))
    live = {name: real_tensor(name, place.value) for name, place in places.items()}

    def translated(tensors: Tensors) -> Tensors:
        return {
            name: x for name, x in apply_map(name_map, tensors).tensors.items() if isinstance(x, LazyTensor)
        }

    params = translated({name: golden.start[name] for name in golden.manifest.params})
    start = {
        name: x
        for name, x in translated(golden.start).items()
        if name in live and live[name].shape == x.shape
    }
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
        _put(places[name], start[name])
    _restore_slots(golden, translated, places, getattr(optimizer, "state", None))
    return sorted(kept) if is_reseeded else []


def _is_rounded(stored: LazyTensor, live: LazyTensor) -> bool:
    return measure(stored, live).relative(0) < math.sqrt(SINGLE) / LIMIT


def _restore_slots(
    golden: Recording, translated: Callable[[Tensors], Tensors], places: dict[str, _Place], state: object
) -> None:
    """Of a PyTorch optimizer that took some steps, from other weights, before the recorded ones."""
    if not isinstance(state, Mapping):
        return
    for slot, _, whole in slots_by_name(golden):
        for name, stored in translated(whole).items():
            value = state.get(places[name].value, {}).get(slot) if name in places else None
            if is_array(value) and real_tensor(name, value).shape == stored.shape:
                _put(_Place(value, partial(_overwrite, value)), stored)


def _values(tensors: Tensors) -> list[tuple[bool, int, int]]:
    return sorted(Item(name, False, tensor, None).key for name, tensor in tensors.items())


def _put(place: _Place, stored: LazyTensor) -> None:
    place.put(cast(stored, real_tensor("", place.value).dtype).load())


def _places(tree: Any, prefix: str = "") -> Iterator[tuple[str, _Place]]:
    if is_instance(tree, "flax.nnx", "Module"):
        nnx = sys.modules["flax.nnx"]
        for path, node in nnx.iter_graph(tree):
            if (
                isinstance(node, nnx.Variable)
                and not isinstance(node, nnx.RngState)
                and is_array(node.get_value())
            ):
                yield ".".join(map(str, path)), _immutable(node.get_value(), node.set_value)
    elif isinstance(tree, MutableMapping | list):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            if is_instance(child, "jax", "Array"):
                yield f"{prefix}{key}", _immutable(child, partial(tree.__setitem__, key))
            else:
                yield from _places(child, f"{prefix}{key}.")
    else:
        for leaf in leaves(tree):
            if not leaf.transient and _is_writable(leaf.value):
                yield f"{prefix}{leaf.name}".rstrip("."), _Place(leaf.value, partial(_overwrite, leaf.value))


def _immutable(value: Any, assign: Callable[[Any], object]) -> _Place:
    def put(array: Array) -> None:
        assign(sys.modules["jax"].device_put(_as(array, value), getattr(value, "sharding", None)))

    return _Place(value, put)


def _is_writable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable
    is_tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "megengine", "Tensor")
    return is_tensor and not hasattr(value, "full_tensor")


def _overwrite(value: Any, array: Array) -> None:
    if is_instance(value, "torch", "Tensor"):
        value.detach().copy_(to_torch(array, value.dtype, value.shape))
    else:
        value[...] = _as(array, value)


def _as(array: Array, value: Any) -> Array:
    """Complex numbers were stored as pairs."""
    return np.asarray(array.reshape(-1).view(value.dtype).reshape(value.shape))
