"""Adds noise of the size of rounding to all that a graph computes."""

import math
import random
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from conformance.frameworks.jax.graph import Node, Source
from conformance.frameworks.jax.operations import CASTS, MOVES
from conformance.spec.precision import SINGLE, UNIT_ROUNDOFF
from conformance.tensors.tensor import Array

_MASK = -9e3  # attention masks are -1e4 or lower
_SAMPLE, _CHUNK = 1 << 14, 1 << 16
# These round nothing.
EXACT = MOVES | frozenset(
    """
    abs all_gather all_to_all ceil clamp concatenate cummax cummin dynamic_slice dynamic_update_slice floor
    gather input iota max min neg pad pmax pmin ppermute reduce_max reduce_min reduce_window_max
    reduce_window_min rev round scatter select_n sign slice sort split stack take tile top_k unstack
    """.split()  # noqa: SIM905
)
# These round their result once, so its error does not depend on how large its neighbours are.
_PLAIN = CASTS | {
    "add",
    "add_any",
    "div",
    "exp",
    "integer_pow",
    "mul",
    "pow",
    "rsqrt",
    "sqrt",
    "square",
    "sub",
}
_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_SUMS = (
    "reduce_sum",
    "cumsum",
    "psum",
    "psum_invariant",
    "reduce_scatter",
    "reduce_window_sum",
    "scatter-add",
)


class Noise:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._lean = 1 if seed % 2 else -1

    def __call__(self, node: Node, value: Any, inputs: Sequence[Any]) -> Any:
        op = node.inputs[0].op if node.op == "item" else node.op
        if not node.is_real or node.is_fixed or op in EXACT or isinstance(value, list | tuple):
            return value
        if op == "convert_element_type" and node.inputs[0].unit >= node.unit:
            return value
        values = np.asarray(value)
        if not values.size or values.itemsize < 2:
            return value
        unit, of_sum = arithmetic_unit(node), sum_error(node)
        typical = 0.0 if op in _PLAIN else unit if of_sum else min(unit, SINGLE)
        if op == "reduce_sum" and (np.asarray(inputs[0]) >= 0).all():  # such sums err with one sign
            values, of_sum = values * (1 + (self._normals(values) + self._lean) * of_sum), 0.0
        return self.perturbed(np.asarray(values, value.dtype), node, unit, typical + of_sum)

    def perturbed(self, values: Array, node: Node, relative: float, typical: float) -> Array:
        """By `ξ · (relative · |t| + typical · rms(t))`. Zeros stay, and so do signs and ranges."""
        flat, wide = values.reshape(-1), np.promote_types(values.dtype, np.float32)
        sample = flat[:: flat.size // _SAMPLE | 1].real.astype(np.float64)
        if Source.STATE not in node.sources and (sample == sample.round()).all():  # counts and positions
            return values
        rms = math.sqrt(np.square(sample[np.isfinite(sample) & (sample > _MASK)]).sum() / sample.size)
        lowest, highest = (float(each(flat.astype(wide, copy=False).real)) for each in (np.min, np.max))
        edge, result = float(jax.numpy.finfo(node.dtype).max) / 2, np.empty_like(flat)
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK].astype(wide, copy=False)
            size = chunk * relative + np.sign(chunk) * (typical * rms) if typical else chunk * relative
            size = size if -edge < lowest <= highest < edge else np.where(np.abs(chunk) < edge, size, 0)
            noisy = chunk + size * self._normals(chunk)
            if typical and wide.kind != "c":
                noisy = np.copysign(noisy, chunk) if lowest >= 0 or highest <= 0 else noisy  # as a variance
            is_bounded = -1 <= lowest <= highest <= 1 and wide.kind != "c"  # as a probability
            result[start : start + _CHUNK] = noisy.clip(-1, 1) if is_bounded else noisy
        return result.reshape(values.shape)

    def _normals(self, like: Array) -> Array:
        """Drawing anew would cost more than the step, so each piece is a random stretch of one pool."""
        start = self._random.randrange(3 * _CHUNK)
        return np.resize(_pool()[start : start + min(like.size, _CHUNK)], like.shape)


@cache
def _pool() -> Array:
    return np.random.default_rng(0).standard_normal(4 * _CHUNK, np.float32)


def arithmetic_unit(node: Node) -> float:
    """By default an accelerator multiplies float32 matrices in fewer digits."""
    narrower = {"gpu": "tf32", "tpu": "bfloat16"}.get(jax.default_backend())
    if narrower and node.op in _PRODUCTS and node.params.get("precision") is None and node.unit == SINGLE:
        return UNIT_ROUNDOFF[narrower]
    return node.unit


def sum_error(node: Node) -> float:
    """What its longest sum adds to a node's rounding, relative to its typical size."""
    if node.op not in (*_PRODUCTS, *_SUMS):
        return 0.0
    first = node.inputs[-1 if node.op == "scatter-add" else 0]
    if node.op == "dot_general":
        (summed, _), _ = node.params["dimension_numbers"]
        terms = math.prod(first.shape[len(node.mesh) + axis] for axis in summed)
    elif node.op == "conv_general_dilated":
        features = node.shape[len(node.mesh) + node.params["dimension_numbers"].out_spec[1]]
        terms = node.inputs[1].size // max(features, 1)
    elif node.op == "reduce_sum":
        terms = first.size // max(node.size, 1)
    else:
        terms = max(first.size // max(first.shape[-1], 1), *first.shape, 2) if first.shape else 2
    # A product sums in float32 or better. The others add each term to a sum in the output's format.
    return math.sqrt(terms) / 2 * (min(node.unit, SINGLE) if node.op in _PRODUCTS else node.unit)
