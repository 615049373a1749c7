"""Finds what two builds of a run have in common. That is the caller's, and no step may change it."""

import io
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks import objects, random_state
from conformance.frameworks.objects import is_plain
from conformance.frameworks.trees import is_module, is_stateful, params_of
from conformance.results.text import some
from conformance.tensors.arrays import is_instance
from conformance.tensors.names import dotted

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
    optimizers = (held.value for held in own if is_instance(held.value, "torch.optim", "Optimizer"))
    optimized = {id(each) for optimizer in optimizers for each in params_of(optimizer)}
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


def _is_trained(held: Reached, optimized: set[int], has_own_arrays: bool) -> bool:
    value, holder = held.value, held.holder
    if objects.is_lazy(value):
        return True
    is_tensor = is_instance(value, "torch", "Tensor")
    if is_instance(value, "torch.nn", "Module") or (is_tensor and value.requires_grad):
        return frameworks.torch.training.takes_gradients(value, holder, optimized)
    if is_tensor or (isinstance(value, np.ndarray) and value.flags.writeable):
        if is_instance(holder, "torch.nn", "Module"):
            return frameworks.torch.training.is_running_statistic(value, holder)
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


def _is_array(value: object) -> bool:
    is_tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "jax", "Array")
    return is_tensor or isinstance(value, np.ndarray)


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
    return frameworks.torch.memory.span(value) if is_instance(value, "torch", "Tensor") else None


def _reachable(run: object, *, through_functions: bool) -> Iterator[Reached]:
    """Every object once, under its shortest name."""
    waiting, seen = deque([Reached("", run)]), {id(run): run}
    while waiting:
        held = waiting.popleft()
        yield held
        value = held.value
        holder = held.holder if isinstance(value, Mapping | list | tuple | deque) else value
        is_library = objects.is_installed(type(value)) and not is_module(value)
        for name, each in _held_by(held, through_functions):
            if id(each) not in seen:
                seen[id(each)] = each
                is_private = not is_module(each) and (held.is_private or (is_library and name[:1] == "_"))
                name = "" if name in _MODULE_TABLES else name
                waiting.append(Reached(dotted(held.name, name), each, holder, is_private))


def _held_by(held: Reached, through_functions: bool) -> Iterator[tuple[str, Any]]:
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
    elif is_instance(value, "torch", "Tensor"):
        found += frameworks.torch.memory.attached(value)
    if isinstance(value, Mapping) or is_stateful(value) or not objects.is_closed(value, held.name):
        found += objects.attributes(value).items()
    return ((str(name), each) for name, each in found if not is_plain(each))
