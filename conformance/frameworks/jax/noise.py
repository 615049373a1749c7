"""Adds noise of the size of rounding to all that a graph computes."""

import math
import random
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from conformance.frameworks import algorithms
from conformance.frameworks.jax.formats import PRODUCTS, arithmetic_unit
from conformance.frameworks.jax.graph import Node, Source
from conformance.frameworks.jax.on_host import as_matrices
from conformance.frameworks.jax.operations import CASTS, MOVES, compute, length
from conformance.spec.precision import SINGLE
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
    def __init__(self, seed: int, gain: float = 1.0) -> None:
        self._gain = gain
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
        if (narrow := arithmetic_unit(node)) > node.unit:
            values = np.asarray(compute(node, [self._narrowed(each, narrow) for each in inputs]))
        unit, of_sum = node.unit, sum_error(node, inputs, values) * self._gain
        typical = 0.0 if op in _PLAIN else unit if of_sum else min(unit, SINGLE)
        if op == "reduce_sum" and (np.asarray(inputs[0]) >= 0).all():  # such sums err with one sign
            values, of_sum = values * (1 + (self._normals(values) + self._lean) * of_sum), 0.0
        return self.perturbed(
            np.asarray(values, value.dtype), node, unit * self._gain, typical * self._gain + of_sum
        )

    def _narrowed(self, operand: Array, unit: float) -> Array:
        """TF32 rounds the operands, so its error stays large where the terms of a sum cancel."""
        if operand.dtype != np.float32:
            return operand
        errors = self._normals(operand) + self._lean * algorithms.TRUNCATION
        return np.asarray(operand * (1 + errors * (unit * self._gain)), np.float32)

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


def sum_error(node: Node, inputs: Sequence[Any], value: Array) -> float:
    """What its longest sum adds to a node's rounding, relative to its typical size."""
    if node.op not in (*PRODUCTS, *_SUMS):
        return 0.0
    first = node.inputs[-1 if node.op == "scatter-add" else 0]
    if node.op == "dot_general":
        (summed, _), _ = node.params["dimension_numbers"]
        terms = math.prod(first.shape[len(node.mesh) + axis] for axis in summed)
    elif node.op == "conv_general_dilated":
        features = node.shape[len(node.mesh) + node.params["dimension_numbers"].out_spec[1]]
        terms = node.inputs[1].size // max(features, 1)
        axes, weight = node.params["dimension_numbers"].rhs_spec[2:], node.inputs[1].shape[len(node.mesh) :]
        strides = [x for key in ("window_strides", "lhs_dilation", "rhs_dilation") for x in node.params[key]]
        terms += algorithms.winograd_terms([weight[axis] for axis in axes], strides)
    elif node.op == "reduce_sum":
        terms = first.size // max(node.size, 1)
    else:
        terms = max(first.size // max(first.shape[-1], 1), *first.shape, 2) if first.shape else 2
    # A product sums in float32 or better. The others add each term to a sum in the output's format.
    error = math.sqrt(terms) / 2 * (min(node.unit, SINGLE) if node.op in PRODUCTS else node.unit)
    if node.op == "dot_general" and value.itemsize == 2 and terms >= algorithms.SPLIT_FROM:
        left, right, _ = as_matrices(len(node.mesh), inputs[0], inputs[1], node.params["dimension_numbers"])
        typical = length(value) / math.sqrt(value.size)
        error += node.unit * algorithms.split_error(*algorithms.sampled(left, right), typical)
    return error
