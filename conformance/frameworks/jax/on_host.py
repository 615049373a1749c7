"""The primitives that NumPy can compute in XLA's place, which compiles each anew for every shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.frameworks.jax.graph import Node, is_real
from conformance.tensors.tensor import Array, Shape

Kernel = Callable[..., Any]  # takes the number of leading axes that are a mesh's, the operands and the params


def _elementwise(function: Callable[..., Any]) -> Kernel:
    def kernel(_: int, *operands: Array, **__: object) -> Any:
        ndim = max(each.ndim for each in operands)
        return function(*(each.reshape(each.shape + (1,) * (ndim - each.ndim)) for each in operands))

    return kernel


def _broadcast(
    lead: int, x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: object
) -> Array:
    lengths = dict(zip(broadcast_dimensions, x.shape[lead:], strict=True))
    spread = x.reshape(*x.shape[:lead], *(lengths.get(axis, 1) for axis in range(len(shape))))
    return np.broadcast_to(spread, (*x.shape[:lead], *shape))


def _transpose(lead: int, x: Array, *, permutation: Sequence[int] | None) -> Array:
    return x.transpose(*range(lead), *_after(lead, permutation)) if permutation else x


def _reshape(lead: int, x: Array, *, new_sizes: Sequence[int], dimensions: Any, **_: object) -> Array:
    return _transpose(lead, x, permutation=dimensions).reshape((*x.shape[:lead], *new_sizes))


def as_matrices(lead: int, x: Array, y: Array, dimension_numbers: Any) -> tuple[Array, Array, Shape]:
    """The operands of a `dot_general` as two stacks of matrices, and the shape of its result."""
    summed, batched = ([_after(lead, side) for side in pair] for pair in dimension_numbers)
    batched = [(*range(lead), *side) for side in batched]
    free = [
        [at for at in range(z.ndim) if at not in s + b]
        for z, s, b in zip((x, y), summed, batched, strict=True)
    ]
    x, y = x.transpose((*batched[0], *free[0], *summed[0])), y.transpose((*batched[1], *summed[1], *free[1]))
    batch, inner = x.shape[: len(batched[0])], int(np.prod(x.shape[x.ndim - len(summed[0]) :]))
    rows, columns = x.shape[len(batch) : x.ndim - len(summed[0])], y.shape[y.ndim - len(free[1]) :]
    count = int(np.prod(batch))
    return x.reshape(count, -1, inner), y.reshape(count, inner, -1), (*batch, *rows, *columns)


def _product(lead: int, x: Array, y: Array, *, dimension_numbers: Any, **_: object) -> Array:
    left, right, shape = as_matrices(lead, x, y, dimension_numbers)
    return np.asarray(left @ right).reshape(shape)


def _after(lead: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(lead + axis for axis in axes)


_MOVES: dict[str, Kernel] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "select_n": _elementwise(
        lambda which, *cases: np.select([which == at for at in range(1, len(cases))], cases[1:], cases[0])
    ),
    "squeeze": lambda lead, x, dimensions: x.squeeze(_after(lead, dimensions)),
    "transpose": _transpose,
}
# IEEE 754 fixes every bit of these.
_ROUNDED: dict[str, Any] = {"add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply}
_ROUNDED |= {"div": np.divide, "sqrt": np.sqrt, "square": np.square, "neg": np.negative, "abs": np.abs}
_ROUNDED |= {
    "max": np.maximum,
    "min": np.minimum,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
}
_ROUNDED |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_IN_ANY_FORMAT: dict[str, Kernel] = {name: _elementwise(function) for name, function in _ROUNDED.items()} | {
    "convert_element_type": lambda _, x, new_dtype, **__: x.astype(new_dtype),
    "reduce_max": lambda lead, x, axes, **_: x.max(_after(lead, axes), initial=-np.inf),
}
# These round as each library likes. In float64 that does not matter, and a second library is a better check.
_FUNCTIONS: dict[str, Any] = {"exp": np.exp, "log": np.log, "log1p": np.log1p, "tanh": np.tanh}
_FUNCTIONS |= {"sin": np.sin, "cos": np.cos, "pow": np.power, "rsqrt": lambda x: 1 / np.sqrt(x)}
_IN_FLOAT64: dict[str, Kernel] = {name: _elementwise(function) for name, function in _FUNCTIONS.items()} | {
    "dot_general": _product,
    "integer_pow": lambda _, x, y: x**y,
    "reduce_sum": lambda lead, x, axes, **_: x.sum(_after(lead, axes)),
}


def host_kernel(node: Node, inputs: Sequence[Any], *, wide: bool) -> Kernel | None:
    if not all(isinstance(each, np.ndarray) and each.size for each in inputs):
        return None
    has_reals = all(is_real(each.dtype) and each.dtype.kind != "c" for each in inputs)
    is_plain = has_reals and is_real(node.params.get("new_dtype", float)) and not node.params.get("out_dtype")
    tables = (_MOVES, _IN_ANY_FORMAT, _IN_FLOAT64)[: 1 + is_plain + (is_plain and wide)]
    return next((table[node.op] for table in tables if node.op in table), None)
