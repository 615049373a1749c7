"""Lends a run what it shares with the caller, such as data or a frozen teacher, and returns it as it was."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.weights import objects, random_state
from conformance.weights.contents import some
from conformance.weights.sharing import Held, storage_of
from conformance.weights.trees import is_instance, is_module

Undo = Callable[[], bool]  # puts one object back, and says whether its state had changed


@contextmanager
def borrowed(shared: Iterable[Held]) -> Iterator[None]:
    undos = [(held.name, undo) for held in shared for undo in _undos(held)]
    try:
        yield
    finally:
        changed = dict.fromkeys(name for name, undo in undos if undo())
    if changed:
        raise InputError(
            f"build() returned the same {some(changed)} twice, and the run changed it; that is undone. "
            "It must make all that a step changes anew, for instance with copy.deepcopy"
        )


def _undos(held: Held) -> Iterator[Undo]:
    value = held.value
    if is_instance(value, "torch", "Tensor"):
        yield from _of_tensor(value)
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not value.dtype.hasobject:
            yield partial(_undo_array, value, value.copy())
    elif is_instance(value, "jax", "Array"):
        yield _kept_from_donation(value)
    elif (state := random_state.own_state(value)) is not None:
        if not random_state.is_global(value):
            yield partial(_undo_generator, value, state)
    elif is_module(value) or not (held.in_library or objects.is_installed(type(value))):
        if isinstance(value, dict):
            yield partial(_undo_dict, value, dict(value))
        elif isinstance(value, list | deque | set | bytearray):
            yield partial(_undo_collection, value, value.copy())
        elif is_module(value) or not objects.is_closed(value, held.name):
            yield partial(_undo_attributes, value, objects.attributes(value))


def _of_tensor(tensor: Any) -> Iterator[Undo]:
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return
    if (storage := storage_of(tensor)) is not None:
        memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        yield partial(_undo_memory, memory, memory.to("cpu", copy=True))
    if (
        tensor.is_leaf
        and tensor.layout == torch.strided
        and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    ):
        yield partial(_undo_tensor, tensor, tensor.data, tensor.grad, tensor.requires_grad)


def _undo_memory(memory: Any, saved: Any) -> bool:
    changed = not saved.equal(memory.cpu())
    if changed:
        memory.copy_(saved)
    return changed


def _undo_tensor(tensor: Any, data: Any, grad: Any, requires_grad: bool) -> bool:
    """A step may also point a tensor at other memory, resize it, freeze it, or leave a gradient on it."""
    moved = (tensor.data_ptr(), tensor.shape) != (data.data_ptr(), data.shape)
    changed = moved or tensor.grad is not grad
    if moved:
        tensor.data = data
    if changed:
        tensor.grad = grad
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    return changed


def _undo_array(array: Any, saved: Any) -> bool:
    changed = bool(array.tobytes() != saved.tobytes())
    if changed:
        array[...] = saved
    return changed


def _kept_from_donation(array: Any) -> Undo:
    """A step that donates an array deletes it, unless NumPy has a view of its memory."""
    jax = sys.modules["jax"]
    data = jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array
    views = [np.asarray(shard.data) for shard in data.addressable_shards if shard.device.platform == "cpu"]

    def release() -> bool:
        views.clear()
        return False

    return release


def _undo_generator(generator: object, state: object) -> bool:
    now = random_state.own_state(generator)
    random_state.set_own_state(generator, state)
    return random_state.fingerprint(now) != random_state.fingerprint(state)


def _undo_collection(collection: Any, saved: Any) -> bool:
    changed = len(collection) != len(saved) or not all(map(_same, collection, saved))
    if changed:
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(saved)
    return changed


def _undo_dict(mapping: dict[Any, Any], saved: dict[Any, Any]) -> bool:
    """To fill a cache or to switch to `eval()` is undone too, but is no change of state."""
    differing = [key for key, value in saved.items() if key not in mapping or not _same(mapping[key], value)]
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    for key in differing:
        mapping[key] = saved[key]
    return any(saved[key] is not None and key != "training" for key in differing)


def _undo_attributes(value: object, saved: dict[str, Any]) -> bool:
    now = objects.attributes(value)
    wanted = dict(now)
    changed = _undo_dict(wanted, saved)
    for name in now.keys() - wanted.keys():
        object.__delattr__(value, name)
    for name, each in wanted.items():
        if name not in now or now[name] is not each:
            object.__setattr__(value, name, each)
    return changed


def _same(first: object, second: object) -> bool:
    return first is second or (
        isinstance(first, int | float | str) and type(first) is type(second) and first == second
    )
