"""Adds noise of the size of rounding to all that a step computes, from a generator of our own."""

import random
from functools import cache
from typing import Any

import torch

from conformance.frameworks.algorithms import TRUNCATION
from conformance.frameworks.torch.devices import widened
from conformance.frameworks.torch.operations import (
    Intercepting,
    defined,
    in_backward,
    is_draw,
    is_one_product,
    is_pointwise,
    is_real,
    name_of,
    named_arguments,
    reals,
    sum_error,
    unit_of,
)
from conformance.spec.precision import SINGLE

_CHUNK = 1 << 18
_SAMPLE = 1 << 14
_MASK = -9e3  # attention masks are -1e4 or lower
# These round nothing, or leave their output unset.
_EXACT = frozenset(
    """
    _foreach_copy _foreach_zero _local_scalar_dense _unsafe_view _unsafe_index abs amax amin cat clamp
    clamp_max clamp_min clone constant_pad_nd copy embedding empty_like fill flip full_like gather hardtanh
    index index_select lift_fresh_copy masked_fill masked_select max max_pool2d_with_indices maximum min
    minimum neg new_empty new_empty_strided new_full new_ones new_zeros ones_like relu repeat resize roll
    select_backward set slice_backward sort stack threshold_backward topk tril triu where zero zeros_like
    """.split()  # noqa: SIM905
)
# These round their result once, so its error does not depend on how large its neighbours are.
_PLAIN = ("_to_copy", "add", "div", "exp", "mean", "mul", "pow", "reciprocal", "rsqrt", "rsub", "sqrt", "sub")


@cache
def _pool(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(4 * _CHUNK, generator=generator, dtype=torch.float32, device="cpu").to(device)


class Normals:
    """Drawing anew would cost more than the step, so each piece is a random stretch of one pool."""

    def __init__(self, seed: int | str) -> None:
        self.random = random.Random(seed)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        pool, count = _pool(tensor.device), tensor.numel()
        starts = [self.random.randrange(3 * _CHUNK) for _ in range(0, count or 1, _CHUNK)]
        pieces = [pool[start : start + _CHUNK] for start in starts]
        return (torch.cat(pieces) if count > _CHUNK else pieces[0])[:count].view(tensor.shape)


class Noise(Intercepting):
    def __init__(self, seed: int, gain: float = 1.0) -> None:
        """`gain` is on all that grows with the roundoff."""
        super().__init__()
        self._gain = gain
        self._normals = Normals(seed)
        self._lean = 1 if seed % 2 else -1

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if "batch_norm" in name and "momentum" in (given := named_arguments(op, args, kwargs)):
            result = self._normalised(op, args, given)
        elif is_one_product(op):
            result = op(*(self._narrowed(each, op) for each in args), **kwargs)
        else:
            result = op(*args, **kwargs)
        if name.removesuffix("_") in _EXACT or is_draw(op, args, kwargs):
            return result
        for output in reals(defined(op, result)):
            is_widened = name == "_to_copy" and output.dtype.itemsize >= args[0].dtype.itemsize
            if output.numel() and output.dtype.itemsize > 1 and not is_widened:
                unit = unit_of(output, None if is_one_product(op) else op)
                # Inside a kernel, sums and functions are computed in float32 or better.
                inner = min(unit, SINGLE) if is_pointwise(op) or name.endswith("softmax") else unit
                inner = 0.0 if name.removesuffix("_") in _PLAIN else inner
                shared = sum_error(op, args, output) * self._gain
                if name.endswith("softmax") and output.ndim:
                    self._shift_rows(output, args[1], shared, is_log="log" in name)
                    shared = 0.0
                if "batch_norm" in name and "backward" not in name and output.ndim > 1:
                    self._shift_channels(output, shared)
                    shared = 0.0
                self.perturb(output, unit * self._gain, inner * self._gain + shared)
        return result

    def _narrowed(self, operand: Any, op: Any) -> Any:
        """TF32 rounds the operands, so its error stays large where the terms of a sum cancel."""
        if not is_real(operand) or (unit := unit_of(operand, op)) == unit_of(operand):
            return operand
        errors = self._normals.like(operand) + self._lean * TRUNCATION
        return operand.clone().mul_(errors.mul_(unit * self._gain).add_(1))

    def _normalised(self, op: Any, args: Any, given: dict[str, Any]) -> Any:
        """BatchNorm writes its running statistics too. It rounds the momentum, which counts in `1 - it`."""
        statistics = reals([given.get("running_mean"), given.get("running_var")])
        olds, momentum = [each.clone() for each in statistics], given["momentum"]
        result = op(**given | {"momentum": momentum * (1 + self._lean * SINGLE)})
        for new, old in zip(statistics, olds, strict=True):
            if not new.equal(old):
                size = (new - old * (1 - momentum)) * sum_error(op, args, new)
                new.add_(size * (self._normals.like(new) + self._lean))
        return result

    def perturb(self, tensor: torch.Tensor, relative: float, typical: float) -> None:
        """In place, by `ξ · (relative · |t| + typical · rms(t))`. Zeros stay, and so do signs and ranges."""
        dense = tensor.contiguous()
        flat, wide = dense.view(-1), torch.promote_types(tensor.dtype, torch.float32)
        sample = flat[:: len(flat) // _SAMPLE | 1].to(wide)
        lowest, highest = map(float, torch.aminmax(flat))
        if not in_backward():
            if highest % 1 == 0 and sample.equal(sample.round()):  # counts, positions and masks are exact
                return
            sample = sample.where(sample > _MASK, 0) if lowest <= _MASK else sample
        rms = float(widened(sample.nan_to_num(0, 0, 0)).square().mean().sqrt())
        edge = torch.finfo(tensor.dtype).max / 2
        for chunk in flat.split(_CHUNK):
            values = chunk.to(wide)
            size = values.abs().mul_(relative).add_(typical * rms).mul_(values.sign())
            if not -edge < lowest <= highest < edge:
                size = size.where(values.abs() < edge, 0)
            noisy = size.mul_(self._normals.like(chunk)).add_(values)
            if lowest >= 0 or highest <= 0:  # a variance or a probability
                noisy = noisy.copysign_(values)
            chunk.copy_(noisy.clamp_(-1, 1) if lowest >= -1 and highest <= 1 else noisy)
        if dense is not tensor:
            tensor.copy_(dense)

    def _shift_channels(self, output: torch.Tensor, size: float) -> None:
        """A channel shares the errors of its mean and its variance, which no pooling averages out."""
        one = output[(slice(1), slice(None), *[slice(1)] * (output.ndim - 2))]
        shift, scale = (self._normals.like(one).to(output.dtype) * size for _ in range(2))
        output.addcmul_(output, scale).add_(shift * output.float().square().mean().sqrt().to(output.dtype))

    def _shift_rows(self, output: torch.Tensor, axis: int, size: float, *, is_log: bool) -> None:
        """A row shares the error of its sum, and the rows lean the same way."""
        shift = (self._normals.like(output.narrow(axis, 0, 1)) + self._lean).to(output.dtype) * size
        if is_log:
            output.add_(shift)
        else:
            output.addcmul_(output, shift).clamp_(max=1)
