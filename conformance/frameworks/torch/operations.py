"""What the modes that watch PyTorch's dispatcher need to know about an operation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from conformance.spec.precision import SINGLE, UNIT_ROUNDOFF

_MACHINERY = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler", "prim")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm")
# These add their terms one by one into the output, or on the CPU into a buffer of the input's dtype.
_NARROW_SUMS = (
    "layer_norm_backward",
    "embedding",
    "index_add",
    "index_put",
    "scatter_add",
    "pool2d_backward",
)
_DROPOUT = ("dropout_p", "dropout")


class Intercepting(TorchDispatchMode):
    """Sees the operations on plain tensors. A subclass, such as a sharded tensor, unwraps itself first."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if op.namespace in _MACHINERY or op.is_view:
            return op(*args, **kwargs or {})
        return self.intercept(op, args, kwargs or {})

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@contextmanager
def unwatched() -> Iterator[None]:
    """For our own arithmetic in the middle of a step."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def name_of(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def is_real(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided


def reals(tree: object) -> list[torch.Tensor]:
    return list(filter(is_real, tree_leaves(tree)))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def unit_of(tensor: torch.Tensor, op: Any = None) -> float:
    """The roundoff of the arithmetic that made it."""
    if op is not None and tensor.is_cuda and tensor.dtype == torch.float32:
        flags = torch.backends.cudnn if "conv" in name_of(op) else torch.backends.cuda.matmul
        if ("conv" in name_of(op) or name_of(op) in _PRODUCTS) and flags.allow_tf32:
            return UNIT_ROUNDOFF["tf32"]
    return UNIT_ROUNDOFF.get(str(tensor.dtype).removeprefix("torch."), torch.finfo(tensor.dtype).eps / 2)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = op._schema.arguments
    defaults = {each.name: each.default_value for each in declared if each.has_default_value()}
    return defaults | dict(zip((each.name for each in declared), args, strict=False)) | kwargs


def dropout_argument(op: Any) -> str | None:
    """Of a fused kernel, such as attention's."""
    return next((each.name for each in op._schema.arguments if each.name in _DROPOUT), None)


def is_draw(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return (rate := dropout_argument(op)) is None or bool(named_arguments(op, args, kwargs)[rate])


def is_truncation(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """To whole numbers, as for T5's buckets. There the last bit decides, and either way is right."""
    is_cast = name_of(op) == "_to_copy" and kwargs.get("dtype") in (torch.int32, torch.int64)
    return is_cast and args[0].dtype in (torch.float32, torch.float64)


def defined(op: Any, result: Any) -> Any:
    """Without a workspace that it leaves partly unset."""
    return result[0] if name_of(op) == "_ctc_loss" else result


def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags or name_of(op) in ("_to_copy", "gelu", "gelu_backward")


def sum_error(op: Any, args: Any, output: torch.Tensor) -> float:
    """What its longest sum adds to an output's rounding, relative to the output's typical size."""
    inputs, name = [each for each in reals(args) if each.numel()], name_of(op)
    if is_pointwise(op) or not inputs:
        return 0.0
    if name == "_euclidean_dist":  # the root of a difference of squares, which cancels for near points
        return math.sqrt(unit_of(output))
    if name in _PRODUCTS and len(inputs) > 1:
        terms = inputs[-2].shape[-1]
    elif "batch_norm" in name and inputs[0].ndim > 1:  # with channels last, in one run over all positions
        terms = inputs[0].numel() // inputs[0].shape[1]
    elif name.startswith("nll_loss") and "backward" not in name:  # it reads one class of each row
        terms = args[1].numel() // max(output.numel(), 1)
    elif "convolution" in name and len(inputs) > 1:
        terms = max(inputs[0].numel() // inputs[0].shape[1] * ("backward" in name), inputs[1][0].numel())
    else:
        terms = max(each.numel() for each in inputs) // max(output.numel(), 1)
        terms = max(terms, inputs[0].shape[args[1]] if name.endswith("softmax") and inputs[0].ndim else 1)
    if any(part in name for part in _NARROW_SUMS):
        return math.sqrt(terms + 1) / 2 * max(map(unit_of, inputs))
    return math.sqrt(terms) / 2 * min(unit_of(output), SINGLE)
