"""Lends a run what it shares with the caller, such as data or a frozen teacher, and returns it as it was."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from conformance.errors import InputError
from conformance.frameworks import objects, random_state, restoring
from conformance.frameworks.restoring import Undo
from conformance.frameworks.trees import is_module
from conformance.results.text import some
from conformance.tensors.loaded import is_instance
from conformance.weights.resume.shared_objects import Reached, storage_of


@contextmanager
def guarded(shared: Iterable[Reached]) -> Iterator[Callable[[], None]]:
    """Yields a function that puts it all back early, so that one trial leaves nothing to the next."""
    undos = [(held.name, undo) for held in shared for undo in _undos(held)]
    changed: dict[str, None] = {}

    def put_back() -> None:
        changed.update({name: None for name, undo in undos if undo()})

    try:
        yield put_back
    finally:
        put_back()
        undos.clear()
    if changed:
        raise InputError(
            f"build() returned the same {some(changed)} twice, and the run changed it; that is undone. "
            "It must make all that a step changes anew, for instance with copy.deepcopy"
        )


def _undos(held: Reached) -> Iterator[Undo]:
    value = held.value
    if is_instance(value, "jax", "Array"):
        yield _kept_from_donation(value)
        return
    is_open = (
        not held.is_private or isinstance(value, np.ndarray) or random_state.own_state(value) is not None
    )
    if is_instance(value, "torch", "Tensor"):
        yield from _of_tensor(value)
    elif is_open and not random_state.is_global(value) and (undo := restoring.of_contents(value)):
        yield undo
    if is_module(value):
        yield restoring.of_attributes(value)
    elif not (held.is_private or objects.is_closed(value, held.name)):
        yield restoring.of_attributes(value, objects.readable)


def _of_tensor(tensor: Any) -> Iterator[Undo]:
    torch = sys.modules["torch"]
    if objects.is_lazy(tensor):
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


def _kept_from_donation(array: Any) -> Undo:
    """A step that donates an array deletes it, unless NumPy has a view of its memory."""
    jax = sys.modules["jax"]
    data = jax.random.key_data(array) if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) else array
    views = [np.asarray(shard.data) for shard in data.addressable_shards if shard.device.platform == "cpu"]
    return partial(lambda _: False, views)  # it only keeps the views alive
