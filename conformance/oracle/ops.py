"""The rest of the differentiable operations."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.oracle.arithmetic import Value, to_numpy
from conformance.oracle.formula import formula
from conformance.oracle.tensor import Operand, Pullback, Tensor, aligned
from conformance.spec import Array

NOWHERE = -1  # an index that reads a zero


def exp(x: Tensor) -> Tensor:
    y = x.xp.exp(x.value)
    return x.compute(y, (x, lambda g: g * y))


def log(x: Tensor) -> Tensor:
    return x.compute(x.xp.log(x.value), (x, lambda g: g / x.value))


def sqrt(x: Tensor) -> Tensor:
    y = x.xp.sqrt(x.value)
    return x.compute(y, (x, lambda g: g / (2 * y)))


def tanh(x: Tensor) -> Tensor:
    """Frameworks take its derivative from the rounded output, and far from 0 that cancels."""
    y = x.xp.tanh(x.value)
    kept = x.arithmetic.rounded(y, 0)
    return x.compute(y, (x, lambda g: g * (1 - kept * kept)))


def erf(x: Tensor) -> Tensor:
    if hasattr(x.xp, "erf"):
        y = x.xp.erf(x.value)
    else:  # the standard has none
        flat = to_numpy(x.value).astype(np.float64, copy=False).ravel()
        elements = np.fromiter(map(math.erf, flat.data), np.float64, flat.size)
        y = x.xp.asarray(elements.reshape(x.value.shape), dtype=x.value.dtype)
    return x.compute(y, (x, lambda g: g * (2 / math.sqrt(math.pi)) * x.xp.exp(-x.value * x.value)))


def sigmoid(x: Tensor) -> Tensor:
    """As with `tanh`, the derivative y (1 − y) cancels where the rounded y is near 1."""
    small = x.xp.exp(-x.xp.abs(x.value))  # which cannot overflow
    y = x.xp.where(x.value < 0, small, x.xp.ones_like(small)) / (1 + small)
    slip = (x.arithmetic.rounded(y, 0) - y) * y  # zero in exact arithmetic
    return x.compute(y, (x, lambda g: g * (small / (1 + small) ** 2 - slip)))


def sign(x: Tensor) -> Tensor:
    return x.derive(x.xp.sign(x.value))


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    c, a, b = aligned(condition, yes, no)
    xp = c.xp
    return c.derive(
        xp.where(c.value, a.value, b.value),
        (a, lambda g: xp.where(c.value, g, xp.zeros_like(g))),
        (b, lambda g: xp.where(c.value, xp.zeros_like(g), g)),
    )


def maximum(x: Tensor, floor: Tensor | float) -> Tensor:
    return where(x < floor, floor, x)


def minimum(x: Tensor, ceiling: Tensor | float) -> Tensor:
    return where(x > ceiling, ceiling, x)


def largest(x: Tensor, axis: int) -> Tensor:
    """The maximum along an axis, as a constant."""
    return x.derive(x.xp.max(x.value, axis=x.value_axis(axis), keepdims=True))


def first_largest(x: Tensor, axis: int) -> Tensor:
    """A mask that is true at the first maximum along an axis."""
    axis = x.value_axis(axis)
    positions = x.xp.reshape(x.xp.arange(x.value.shape[axis]), (-1, *(1,) * (x.value.ndim - axis - 1)))
    return x.derive(positions == x.xp.argmax(x.value, axis=axis, keepdims=True))


def ties(x: Tensor, counted: Tensor) -> Tensor:
    """1 at every maximum along the second-last axis, among the elements that count."""
    candidates = where(counted, x, -math.inf)
    return where(candidates < largest(candidates, -2), 0, 1)


def or_close_second(maxima: Tensor, x: Tensor, counted: Tensor) -> Tensor:
    """The identity. It marks the maxima of x along its second-last axis, whose gradient may go astray."""
    candidates = where(counted, x, -math.inf)
    peaks = largest(candidates, -2).value
    astray = (x, lambda g: x.arithmetic.tipped(g, candidates.value, peaks))
    return maxima.derive(maxima.value, (maxima, lambda g: g), astray)


def all_finite(x: Tensor) -> bool:
    return bool(x.xp.all(x.xp.isfinite(x.value)))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    xp, axis = parts[0].xp, parts[0].value_axis(axis)
    members = max(part.value.shape[0] for part in parts)
    ends = np.cumsum([part.value.shape[axis] for part in parts]).tolist()

    def cut(start: int, end: int) -> Pullback:
        return lambda g: g[(*(slice(None),) * axis, slice(start, end), ...)]

    joined = xp.concat([xp.broadcast_to(part.value, (members, *part.shape)) for part in parts], axis=axis)
    return parts[0].derive(joined, *zip(parts, map(cut, [0, *ends], ends), strict=False))


def split(x: Tensor, count: int) -> list[Tensor]:
    """Equal parts of the last axis."""
    parts = np.split(np.arange(x.shape[-1]), count)
    if count <= 4:
        return [gather(x, indices) for indices in parts]
    # By halves, since each part's gradient is as large as what it was cut from.
    halves = parts[: count // 2], parts[count // 2 :]
    return [part for half in halves for part in split(gather(x, np.concatenate(half)), len(half))]


def gather(x: Tensor, indices: Array) -> Tensor:
    """`x[..., indices]`."""
    return x.derive(_take(x, x.value, indices), (x, lambda g: _add_at(x, g, indices, x.shape[-1])))


def scatter(x: Tensor, indices: Array, length: int) -> Tensor:
    """The adjoint of `gather`: adds each element to its index along a new last axis."""
    return x.derive(_add_at(x, x.value, indices, length), (x, lambda g: _take(x, g, indices)))


def _take(x: Tensor, value: Value, indices: Array) -> Value:
    xp = x.xp
    padded = xp.concat([value, xp.zeros_like(value[..., :1])], axis=-1) if NOWHERE in indices else value
    taken = xp.take(padded, xp.asarray(indices.ravel() % padded.shape[-1]), axis=value.ndim - 1)
    return xp.reshape(taken, (*value.shape[:-1], *indices.shape))


def _add_at(x: Tensor, value: Value, indices: Array, length: int) -> Value:
    # The standard has no scatter, so list the elements that belong to each index and gather those.
    flat = indices.ravel()
    elements = np.argsort(flat, kind="stable")[np.count_nonzero(flat == NOWHERE) :]
    hit, first, columns = np.unique(flat[elements], return_index=True, return_inverse=True)
    repeats = np.arange(len(elements)) - first[columns]
    table = np.full((repeats.max(initial=0) + 1, max(len(hit), 1)), NOWHERE)
    table[repeats, columns] = elements
    flat_value = x.xp.reshape(value, (*value.shape[: -indices.ndim], -1))
    terms = _take(x, flat_value, table)
    sums = x.arithmetic.added_one_by_one(x.xp.sum(terms, axis=-2), terms, (table != NOWHERE).sum(0))
    if len(hit) == length:
        return sums
    places = np.full(length, NOWHERE)
    places[hit] = np.arange(len(hit))
    return _take(x, sums, places)


def rounded(x: Tensor, terms: int = 0, gradient_terms: int = 0, narrowed_to: str | None = None) -> Tensor:
    """The identity. It marks where a framework rounds x and its gradient, each a sum of so many terms."""
    round_off = x.arithmetic.rounded
    return x.derive(round_off(x.value, terms, narrowed_to), (x, lambda g: round_off(g, gradient_terms)))


@formula
def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, with the lengths of its sums."""
    stacked = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    multiplications = stacked * a.shape[-2] * a.shape[-1] * b.shape[-1]
    y = _summed(a, 0, multiplications // a.size) @ _summed(b, 0, multiplications // b.size)
    return _summed(y, a.shape[-1], 0)


def _summed(x: Tensor, terms: int, gradient_terms: int) -> Tensor:
    x, in_parts = rounded(x, terms, gradient_terms), x.arithmetic.added_in_parts
    return x.derive(in_parts(x.value, terms), (x, lambda g: in_parts(g, gradient_terms)))


@formula
def add_bias(x: Tensor, bias: Tensor) -> Tensor:
    """`x + bias`. Ahead of a normalisation, the terms of the bias's gradient cancel to zero."""
    x, bias = aligned(x, rounded(bias, 0, x.size // bias.size))
    summed = (bias, lambda g: x.arithmetic.cancelled(*sum_and_magnitude(g, like=bias)))
    return x.derive(x.value + bias.value, (x, lambda g: g), summed)


def sum_and_magnitude(terms: Value, *, like: Tensor) -> tuple[Value, Value]:
    """The sums of the terms and of their sizes, over the axes along which `like` is broadcast."""
    xp, axes = like.xp, tuple(i for i, n in enumerate(like.shape, start=1) if n == 1)
    return xp.sum(terms, axis=axes, keepdims=True), xp.sum(xp.abs(terms), axis=axes, keepdims=True)


def mean(x: Tensor, *axes: int) -> Tensor:
    total = x.sum(*axes)
    terms = x.size // total.size
    return rounded(total / terms, terms, terms) if terms > 1 else rounded_gradient(total, terms)


def uncancelled(total: Tensor, terms: int) -> Tensor:
    """`rounded`, for sums of positive terms. Each rounds at its own size, so a small one keeps its sign."""
    arithmetic = total.arithmetic
    # Twice the noise, which is what `rounded` gives sums that are all of one size.
    value = arithmetic.accumulated(2 * total.value, terms) - total.value
    return total.derive(value, (total, lambda g: arithmetic.rounded(g, terms)))


def rounded_gradient(x: Tensor, terms: int) -> Tensor:
    return x.derive(x.value, (x, lambda g: x.arithmetic.rounded(g, terms)))


def as_copies(x: Tensor) -> Tensor:
    """Marks values that may repeat one element. Their gradients round before their sum, which may cancel."""
    return rounded_gradient(x, 0)


def mean_square(x: Tensor, *axes: int) -> Tensor:
    total = (x * x).sum(*axes)
    total = total.derive(x.arithmetic.of_squares(total.value, x.value), (total, lambda g: g))
    terms = x.size // total.size
    return uncancelled(total / terms, terms)


def norm(x: Tensor) -> Tensor:
    return sqrt(rounded((x * x).sum(), x.size))


def log_softmax(x: Tensor) -> Tensor:
    shifted, terms = x - largest(x, -1), x.shape[-1]
    # The sum's own rounding is what keeps a peaked softmax's gradient from cancelling exactly.
    return shifted - log(uncancelled(exp(shifted).sum(-1), terms))


def softmax(x: Tensor) -> Tensor:
    return rounded(exp(log_softmax(x)), x.shape[-1])
