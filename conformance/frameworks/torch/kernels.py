"""Judges each kernel against itself in float64, on contiguous CPU copies of the inputs that it really got."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from conformance.frameworks import random_state
from conformance.frameworks.torch.devices import widened
from conformance.frameworks.torch.draws import Stilling
from conformance.frameworks.torch.float64 import Widener, grouped_mm, in_float64
from conformance.frameworks.torch.noise import Noise, Normals
from conformance.frameworks.torch.operations import (
    Intercepting,
    defined,
    in_backward,
    is_draw,
    is_real,
    name_of,
    reals,
    sum_error,
    unit_of,
)
from conformance.judge import judge
from conformance.judge.norms import Length
from conformance.results.finding import Finding, Place, stated
from conformance.spec.precision import SINGLE
from conformance.tensors.arrays import real_tensor

_NUDGES = 4
_NORMS = ("_foreach_norm", "linalg_vector_norm", "norm")  # their squares underflow long before their inputs
_UNSET = ("empty", "new_empty", "resize", "set_", "as_strided", "_local_scalar", "record_stream")
_WRITES_STATISTICS = "batch_norm"  # though its schema does not say so


class _Rounding(NamedTuple):
    """Of one output."""

    share: float  # of its length
    gain: float = 1.0  # on what one rounding of the inputs does to it, since a long sum rounds many times
    least: float = 0.0


class Replaying(Intercepting):
    """Once for each operation, shape, stride and dtype. A `doubtful` row was not replayed."""

    def __init__(self, findings: list[Finding], most_elements: int, small: int = 0) -> None:
        """An operation on up to `small` elements is replayed at every call."""
        super().__init__()
        self._findings, self._most_elements, self._small = findings, most_elements, small
        self._seen: set[Hashable] = set()
        self._normals = Normals(0)
        self.wrong: list[Finding] = []  # with the operation as the cause, such as "aten.mm"

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = name_of(op), (args, kwargs)
        if name.startswith(_UNSET) or is_draw(op, args, kwargs) or not self._is_new(op, given):
            return op(*args, **kwargs)
        given = _kept(op, given)
        result = op(*args, **kwargs)
        outputs = _results(op, result, args)
        at = Place("gradient" if in_backward() else "forward", _described(name, given))

        def judged() -> Iterator[Finding]:
            if (size := sum(each.numel() for each in reals((given, outputs)))) > self._most_elements:
                raise MemoryError("it is too large")
            least = math.sqrt(size * torch.finfo(torch.float32).tiny) if name in _NORMS else 0.0
            roundings = [_rounding(op, given, each, least) for each in outputs]
            found = list(_judged(outputs, exact := _in_float64(op, given), [], roundings, at))
            if not all(each.ok for each in found):  # the costly part of the spread, where terms cancel
                others = [_in_float64(op, given, self._normals) for _ in range(_NUDGES)]
                found = list(_judged(outputs, exact, others, roundings, at))
            yield from found

        self._note(judged(), at, str(op.overloadpacket))
        return result

    def function(self, kind: type, apply: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """A custom autograd function is a kernel too, with its backward."""
        is_users = not kind.__module__.startswith("torch.")
        if is_users and torch.is_grad_enabled() and not in_backward() and self._is_new(kind, args):
            at = Place("gradient", _described(kind.__name__, args))
            # A checkpoint around it would count what the replay saves.
            with _disable_current_modes(), saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
                self._note(_judged_function(apply, args, at), at, kind.__name__)
        return apply(*args)

    def _note(self, findings: Iterator[Finding], at: Place, operation: str) -> None:
        try:
            worst = sorted(findings, key=lambda each: (each.ok, -(each.score or 0)))[:1]
            self._findings += worst
            self.wrong += (replace(each, cause=operation) for each in worst if not each.ok)
        except Exception as error:  # whatever it was, the user's own step did not meet it
            self._findings.append(stated(at.stage, at.tensor, "doubtful", str(error).partition("\n")[0]))

    def _is_new(self, op: Hashable, given: Any) -> bool:
        def kind(x: Any) -> Hashable:
            if isinstance(x, torch.Tensor):
                return x.shape, x.dtype, x.layout == torch.strided and x.stride()
            return x if isinstance(x, int | str | torch.dtype) else None

        key = (op, *map(kind, tree_leaves(given)))
        size = sum(each.numel() for each in reals(given))
        is_new = size > 0 and (size <= self._small or key not in self._seen)
        self._seen.add(key)
        return is_new


class Mending(Intercepting):
    """Overwrites what these operations give with their replay, to see whether a failure goes with them."""

    def __init__(self, operations: Collection[str]) -> None:
        super().__init__()
        self._operations = operations

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if str(op.overloadpacket) not in self._operations:
            return op(*args, **kwargs)
        exact = _in_float64(op, (args, kwargs))
        result = op(*args, **kwargs)
        for got, due in zip(_results(op, result, args), exact, strict=True):
            if isinstance(got, torch.Tensor) and isinstance(due, torch.Tensor) and got.shape == due.shape:
                got.copy_(due.to(got.dtype))
        return result


def _kept(op: Any, given: Any) -> Any:
    """The inputs as they are before the operation writes into them."""
    if not (op._schema.is_mutable or _WRITES_STATISTICS in name_of(op)):
        return given
    return tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, given)


def _in_float64(op: Any, given: Any, nudges: Normals | None = None) -> list[Any]:
    args, kwargs = tree_map(lambda x: _widened(x, nudges), given)
    names = [each.name for each in op._schema.arguments][: len(args)]
    if nudges and _WRITES_STATISTICS in name_of(op) and "momentum" in names:
        at = names.index("momentum")  # the kernel rounds it, which counts in `1 - it`
        args = (*args[:at], args[at] * (1 + min(unit_of(reals(given)[0]), SINGLE)), *args[at + 1 :])
    kernel = grouped_mm if name_of(op) == "_grouped_mm" else op
    return _results(op, kernel(*args, **kwargs), args)


def _widened(value: Any, nudges: Normals | None) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return value
    dtype = torch.complex128 if value.is_complex() else torch.float64 if is_real(value) else value.dtype
    # Moved first, since the device may have no float64.
    wide = value.cpu().to(dtype, copy=True, memory_format=torch.contiguous_format)
    if nudges and is_real(value):
        wide.mul_(nudges.like(wide).double().mul_(unit_of(value)).add_(1))
    return wide


def _rounding(op: Any, given: Any, output: Any, least: float) -> _Rounding:
    if not is_real(output):
        return _Rounding(0.0)
    of_sum = sum_error(op, given[0], output)
    stored, read = (max(unit_of(x, by) for x in reals(given)) for by in (None, op))  # TF32 reads fewer digits
    return _Rounding(unit_of(output, op) + of_sum, (read + of_sum) / stored, least)


def _judged_function(apply: Callable[..., Any], args: tuple[Any, ...], at: Place) -> Iterator[Finding]:
    def run(mode: AbstractContextManager[object], change: Callable[[torch.Tensor], Any]) -> list[Any]:
        inputs = [
            change(x.detach().clone()).requires_grad_(x.requires_grad) if is_real(x) else x for x in args
        ]
        live, normals = [x for x in inputs if is_real(x) and x.requires_grad], Normals(0)
        with random_state.preserved(), Stilling(), mode:
            outputs = [
                x for x in reals(apply(*(x.clone() if is_real(x) else x for x in inputs))) if x.grad_fn
            ]
            with torch._C.DisableTorchFunction(), _disable_current_modes():  # the same numbers in any format
                seeds = [(normals.like(x) * 16).round().div(16).to(x.dtype) for x in outputs]
            values = [x.detach().clone() for x in outputs]
            with torch._C._DisableAutocast():
                return (
                    [*values, *torch.autograd.grad(outputs, live, seeds, allow_unused=True)] if values else []
                )

    def noisy(seed: int) -> list[Any]:
        def nudged(x: torch.Tensor) -> torch.Tensor:
            noise.perturb(x, unit_of(x), 0.0) if x.numel() else None
            return x

        noise = Noise(seed)
        return run(noise, nudged)

    observed, exact = run(nullcontext(), lambda x: x), run(in_float64(Widener([])), widened)
    roundings = [_Rounding(unit_of(x) if is_real(x) else 0.0) for x in observed]
    yield from _judged(observed, exact, [noisy(seed) for seed in range(4 * _NUDGES)], roundings, at, observed)


def _judged(
    observed: list[Any],
    exact: list[Any],
    others: list[list[Any]],
    roundings: list[_Rounding],
    at: Place,
    centres: list[Any] | None = None,
) -> Iterator[Finding]:
    """The spread is how far the others lie from the centres, which are the exact values unless given."""
    for index, (got, due) in enumerate(zip(observed, exact, strict=True)):
        if not (is_real(got) and is_real(due) and got.numel() and got.shape == due.shape):
            continue
        is_due, info = None, torch.finfo(got.dtype)
        if not -info.max / 2 < float(due.min()) <= float(due.max()) < info.max / 2:  # masks and overflows
            is_due = due.abs() < info.max / 2

        def finite(x: torch.Tensor, is_due: torch.Tensor | None = is_due) -> torch.Tensor:
            return x if is_due is None else x.where(is_due.to(x.device), 0)

        centre = (centres or exact)[index]
        apart = [float(finite(widened(each[index]) - widened(centre)).norm()) for each in others]
        share, gain, least = roundings[index]
        sigma = gain * math.hypot(*apart) / math.sqrt(len(apart) or 1) + share * float(finite(due).norm())
        sigma += least + info.tiny * info.eps * math.sqrt(got.numel())  # what underflows
        pair = real_tensor(at.tensor, finite(got.to(due.device))), real_tensor(at.tensor, finite(due))
        yield judge(*pair, Length(sigma), at).finding()


def _results(op: Any, result: Any, args: Any) -> list[Any]:
    """What it returns or, like a fused optimizer, writes into its arguments."""
    declared = list(zip(op._schema.arguments, args, strict=False))
    if result is None:
        return list(tree_leaves([x for each, x in declared if each.alias_info and each.alias_info.is_write]))
    statistics = [x for each, x in declared if each.name in ("running_mean", "running_var")]
    return list(tree_leaves([defined(op, result), statistics]))


def _described(name: str, given: Any) -> str:
    shapes = (f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in reals(given)[:3])
    return f"{name}({', '.join(shapes)})"
