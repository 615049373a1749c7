"""What the modes that watch PyTorch's dispatcher need to know about an operation."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from conformance.frameworks import algorithms
from conformance.frameworks.torch.formats import Kind, product_format
from conformance.spec.precision import SINGLE, UNIT_ROUNDOFF

_MACHINERY = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "profiler", "prim")
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm")
_SPLIT = ("mm", "addmm", "bmm", "baddbmm")
# These multiply matrices too.
_OTHER_PRODUCTS = (
    *("addbmm", "_addmm_activation", "linear", "linear_backward", "_trilinear", "_euclidean_dist"),
    *(f"_scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")),
)
_INDEX = {"index_add": 2, "index_add_": 2, "embedding_dense_backward": 1}  # its place among the arguments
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
    """The roundoff of the arithmetic that made it, or in which `op` reads it."""
    if op is not None and tensor.dtype == torch.float32 and (kind := _kind_of(name_of(op))):
        return UNIT_ROUNDOFF[product_format(kind, tensor.device)]
    return UNIT_ROUNDOFF.get(str(tensor.dtype).removeprefix("torch."), torch.finfo(tensor.dtype).eps / 2)


def _kind_of(name: str) -> Kind | None:
    if name.removesuffix("_") in (*_PRODUCTS, *_OTHER_PRODUCTS):
        return "matmul"
    return "conv" if "convolution" in name else "rnn" if "_rnn" in name else None


def is_one_product(op: Any) -> bool:
    """As against a fused kernel, which also multiplies what it has computed itself."""
    return name_of(op) in _PRODUCTS or "convolution" in name_of(op)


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
        return math.sqrt(unit_of(output, op))
    if name in _PRODUCTS and len(inputs) > 1:
        terms = inputs[-2].shape[-1]
    elif "batch_norm" in name and inputs[0].ndim > 1:  # with channels last, in one run over all positions
        terms = inputs[0].numel() // inputs[0].shape[1]
    elif name.startswith("nll_loss") and "backward" not in name:  # it reads one class of each row
        terms = args[1].numel() // max(output.numel(), 1)
    elif "convolution" in name and len(inputs) > 1:
        terms = max(inputs[0].numel() // inputs[0].shape[1] * ("backward" in name), inputs[1][0].numel())
        given = named_arguments(op, args, {})
        strides = [*given.get("stride", ()), *given.get("dilation", ())]
        terms += algorithms.winograd_terms(given.get("weight", inputs[1]).shape[2:], strides)
    else:
        terms = max(each.numel() for each in inputs) // max(output.numel(), 1)
        terms = max(terms, inputs[0].shape[args[1]] if name.endswith("softmax") and inputs[0].ndim else 1)
    if any(part in name for part in _NARROW_SUMS):
        crowded = math.sqrt(_most_repeats(args[_INDEX[name]])) / 2 if name in _INDEX else 0.0
        unit = max(map(unit_of, inputs))
        return max(math.sqrt(terms + 1) / 2 * unit, crowded * min(unit, SINGLE))
    is_long = name in _SPLIT and len(inputs) > 1 and terms >= algorithms.SPLIT_FROM and output.numel()
    split = _split_error(inputs[-2], inputs[-1], output) if is_long else 0.0
    return math.sqrt(terms) / 2 * min(unit_of(output), SINGLE) + split


def _most_repeats(index: torch.Tensor) -> int:
    """A common token's row gets far more terms than the average row."""
    return int(index.cpu().unique(return_counts=True)[1].max()) if index.numel() else 0


def _split_error(left: torch.Tensor, right: torch.Tensor, output: torch.Tensor) -> float:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(output.dtype)
    if not (name and getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction")):
        return 0.0
    with unwatched():
        sides = algorithms.sampled(*(each if each.ndim == 3 else each[None] for each in (left, right)))
        typical = float(output.norm(dtype=torch.float32)) / math.sqrt(output.numel())
        first, second = (each.float().numpy(force=True) for each in sides)
    return unit_of(output) * algorithms.split_error(first, second, typical)
