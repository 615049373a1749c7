"""Finds what two builds of a run have in common. That is the caller's, and no step may change it."""

import io
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from conformance.errors import InputError
from conformance.frameworks import objects, random_state
from conformance.frameworks.trees import is_module, is_stateful
from conformance.results.text import some
from conformance.tensors.loaded import is_instance
from conformance.tensors.names import dotted
from conformance.weights.resume.run_entries import is_plain

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
# A loose array does not say whether it is state or data. Its name only decides how early the error comes.
_STATE = re.compile(
    r"\b(w|b|theta|weights?|bias|params?|parameters|model|buffers|stats|opt\w*|momentum|ema|shadow)(\.\d+)*$"
    r"|\b(weights|params|parameters|buffers|opt_state)\.",
    re.IGNORECASE,
)


class Reached(NamedTuple):
    name: str
    value: Any
    holder: Any = None  # the innermost object that it lies in, dicts and lists aside
    is_private: bool = False  # behind a private attribute of a library's object that is no module


def shared_between(first: object, second: object) -> list[Reached]:
    """What the second run shares with the first. Raises if training is bound to change any of it."""
    theirs = list(_reachable(first, through_functions=True))
    is_shared = _sharing_with(theirs)
    # A function may capture far more than it uses, such as the caller's own trainer.
    own = list(_reachable(second, through_functions=False))
    optimized = {id(each) for held in own for each in _optimized_by(held.value)}
    has_own_arrays = any(_is_array(held.value) and not is_shared(held.value) for held in own)
    refused = [
        held.name if _is_array(held.value) else f"{held.name} ({type(held.value).__name__})".strip()
        for held in own
        if is_shared(held.value) and _is_trained(held, optimized, has_own_arrays)
    ]
    if first is second or refused:
        raise InputError(
            f"build() returned the same {some(refused) or 'run'} twice, or the same memory; "
            "it must make all that a step changes anew, for instance with copy.deepcopy"
        )
    return [held for held in _reachable(second, through_functions=True) if is_shared(held.value)]


def storage_of(tensor: Any) -> Any:
    """None for a PyTorch tensor that has no memory of its own: empty, sparse, meta, lazy, or a wrapper."""
    with suppress(RuntimeError, ValueError):
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() and storage.nbytes() else None
    return None


def _is_trained(held: Reached, optimized: set[int], has_own_arrays: bool) -> bool:
    value, holder = held.value, held.holder
    if objects.is_lazy(value):
        return True
    if is_instance(value, "torch.nn", "Module"):
        return any(_trains(each, value, optimized) for each in value.parameters())
    if is_instance(value, "torch", "Tensor") and value.requires_grad:
        return _trains(value, holder, optimized)
    if is_instance(value, "torch", "Tensor") or (isinstance(value, np.ndarray) and value.flags.writeable):
        if is_instance(holder, "torch.nn", "Module"):
            return bool(holder.training and getattr(holder, "track_running_stats", False)) and any(
                value is each for each in holder.buffers()
            )
        if is_instance(holder, "torch.optim", "Optimizer"):
            return ".state." in f".{held.name}"
        is_loose = not any(map(objects.is_installed, type(holder).__mro__))  # unlike a sampler's weights
        return not has_own_arrays or (is_loose and bool(_STATE.search(held.name)))
    if random_state.own_state(value) is not None:
        return not random_state.is_global(value)
    if is_instance(value, "keras", "Variable"):
        return bool(value.trainable)
    return (
        (is_stateful(value) and not is_module(value))
        or (isinstance(value, Iterator) and not isinstance(value, io.IOBase))
        or (hasattr(type(value), "put_nowait") and not held.is_private)  # a queue: a thread may be serving it
        or is_instance(value, "flax.nnx", "Variable")
        or is_instance(value, "megengine", "Tensor")
    )


def _trains(tensor: Any, holder: Any, optimized: set[int]) -> bool:
    """A teacher is often frozen by no more than `eval()`, and by being left out of the optimizer."""
    is_in_eval = is_instance(holder, "torch.nn", "Module") and not holder.training
    is_teacher = optimized and id(tensor) not in optimized and is_in_eval
    return bool(tensor.requires_grad and not is_teacher)


def _optimized_by(value: Any) -> Iterator[object]:
    if is_instance(value, "torch.optim", "Optimizer"):
        yield from (each for group in value.param_groups for each in group["params"])


def _is_array(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        or is_instance(value, "torch", "Tensor")
        or is_instance(value, "jax", "Array")
    )


def _sharing_with(theirs: list[Reached]) -> Callable[[object], bool]:
    """Tests for being one of these objects, or overlapping one's memory."""
    ids = {id(held.value) for held in theirs}
    spans = sorted(filter(None, (_span(held.value) for held in theirs)))
    starts, ends = [start for start, _ in spans], list(accumulate((end for _, end in spans), max))

    def is_shared(value: object) -> bool:
        if (span := _span(value)) is None:
            return id(value) in ids
        earlier = bisect_left(starts, span[1])
        return earlier > 0 and ends[earlier - 1] > span[0]

    return is_shared


def _span(value: Any) -> tuple[tuple[str, int], tuple[str, int]] | None:
    """The first address and the one past the last, each with its device."""
    if isinstance(value, np.ndarray) and value.size:
        reach = [stride * (size - 1) for stride, size in zip(value.strides, value.shape, strict=True)]
        start = value.ctypes.data + sum(each for each in reach if each < 0)
        return ("cpu", start), ("cpu", start + sum(map(abs, reach)) + value.itemsize)
    if is_instance(value, "torch", "Tensor") and (storage := storage_of(value)) is not None:
        device, start = str(storage.device), storage.data_ptr()
        return (device, start), (device, start + storage.nbytes())
    return None


def _reachable(run: object, *, through_functions: bool) -> Iterator[Reached]:
    """Every object once, under its shortest name."""
    waiting, seen = deque([Reached("", run)]), {id(run): run}
    while waiting:
        held = waiting.popleft()
        yield held
        value = held.value
        holder = held.holder if isinstance(value, Mapping | list | tuple | deque) else value
        is_library = objects.is_installed(type(value)) and not is_module(value)
        for name, each in _contents(held, through_functions):
            if id(each) not in seen:
                seen[id(each)] = each
                is_private = not is_module(each) and (held.is_private or (is_library and name[:1] == "_"))
                name = "" if name in _MODULE_TABLES else name
                waiting.append(Reached(dotted(held.name, name), each, holder, is_private))


def _contents(held: Reached, through_functions: bool) -> Iterator[tuple[str, Any]]:
    value = held.value
    found: list[tuple[object, Any]] = []
    if (captured := objects.captured(value)) is not None:
        found += captured.items() if through_functions else ()
    elif isinstance(value, dict):
        found += objects.labelled(list(dict.items(value)))
    elif (members := objects.members(value)) is not None:
        found += (pair for pair in enumerate(members) if not is_plain(pair[1]))
    elif isinstance(value, np.random.Generator):
        found.append(("", value.bit_generator))
    elif is_instance(value, "torch", "Tensor") and not objects.is_lazy(value) and value.is_leaf:
        found += [("grad", value.grad), ("values", value._values() if value.is_sparse else None)]
    if isinstance(value, Mapping) or is_stateful(value) or not objects.is_closed(value, held.name):
        found += objects.attributes(value).items()
    return ((str(name), each) for name, each in found if not is_plain(each))
