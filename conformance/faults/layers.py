"""Faults of layers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.oracle import dense, model, norms, ops, sequence, spatial
from conformance.oracle.ops import concat, gather, maximum, mean, rounded, sigmoid, split, sqrt, tanh, where
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Array
from conformance.spec.windows import Windows


def _with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """One formula forward and another backward."""
    return other.derive(value.value, (other, lambda g: g))


def _to_bits(value: Any, xp: Any, bits: int) -> Any:
    scaled = value * (2.0 ** (xp.finfo(value.dtype).nmant + 1 - bits) + 1)  # Veltkamp's splitting
    return scaled - (scaled - value)


def _tf32_product(a: Tensor, b: Tensor) -> Tensor:
    def narrow(x: Tensor) -> Tensor:
        return x.derive(_to_bits(x.value, x.xp, 11), (x, lambda g: g))

    return ops.product.original(narrow(rounded(a)), narrow(rounded(b)))


def _bf16_backward_product(a: Tensor, b: Tensor) -> Tensor:
    y = ops.product.original(a, b)
    return y.derive(y.value, (y, lambda g: _to_bits(g, y.xp, 8)))


def _last_duplicate_wins(table: Tensor, ids: Array) -> Tensor:
    flat = ids.ravel()
    is_last = np.array([id_ not in flat[i + 1 :] for i, id_ in enumerate(flat)]).reshape(*ids.shape, 1)
    rows = dense.lookup.original(table, ids)
    return where(rows.lift(is_last), rows, rows.detach())


def _row_zero_frozen(table: Tensor, ids: Array) -> Tensor:
    rows = dense.lookup.original(table, ids)
    return where(rows.lift(ids[..., None] > 0), rows, rows.detach())


def _flipped_kernel(weight: Tensor) -> Tensor:
    cells = weight.reshape(*weight.shape[:2], -1)
    return spatial.kernel.original(gather(cells, np.arange(cells.shape[-1])[::-1]))


def _odd_padding_first(windows: Windows) -> list[Array]:
    return spatial.cells.original(replace(windows, padding=tuple((b, a) for a, b in windows.padding)))


def _ties(windows: Tensor, inside: Tensor) -> Tensor:
    """1 at every maximum of each window."""
    candidates = where(inside, windows, -math.inf)
    return where(candidates < ops.largest(candidates, -2), 0, 1)


def _every_tie_takes_the_gradient(windows: Tensor, inside: Tensor) -> Tensor:
    peaks = spatial.window_max.original(windows, inside)
    return _with_gradient_of(peaks, (windows * _ties(windows, inside)).sum(-2))


def _ties_share_the_gradient(windows: Tensor, inside: Tensor) -> Tensor:
    ties, peaks = _ties(windows, inside), spatial.window_max.original(windows, inside)
    return _with_gradient_of(peaks, (windows * ties).sum(-2) / ties.sum(-2))


def _whole_kernel_backward(layer: spec.AvgPool, x: Tensor) -> Tensor:
    y = spatial.avg_pool.original(layer, x)
    if not layer.count_padding:
        return y
    sizes = spatial.window_sizes(layer, layer.windows(x.shape[2:])).reshape(y.shape[2:])
    return _with_gradient_of(y, y * (sizes / math.prod(layer.kernel)))


def _floored_bounds(length: int, count: int) -> tuple[Array, Array]:
    edges = np.arange(count + 1) * length // count
    return edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)


def _even_bounds(length: int, count: int) -> tuple[Array, Array]:
    starts = np.arange(count) * (length // count)
    return starts, starts + length - starts[-1]


def _unbiased_moments(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    centre, variance = norms.moments.original(x, *axes)
    return centre, norms.unbiased.original(variance, x.size // centre.size)


def _one_pass_moments(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    centre = mean(x, *axes)
    return centre, maximum(mean(x * x, *axes) - centre * centre, 0)


def _tracked_twice(layer: spec.BatchNorm, buffers: dict[str, Tensor], *batch: Any) -> dict[str, Tensor]:
    return norms.track.original(layer, norms.track.original(layer, buffers, *batch), *batch)


def _interleaved_groups(x: Tensor, groups: int, eps: float) -> Tensor:
    batch, channels = x.shape[:2]
    regrouped = x.reshape(batch, channels // groups, groups, -1).swap(1, 2)
    y = norms.standardize_groups.original(regrouped, groups, eps)
    return y.swap(1, 2).reshape(*x.shape)


def _rotate_neighbours(x: Tensor, base: float) -> Tensor:
    evens_first = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()
    return gather(sequence.rotate.original(gather(x, evens_first), base), np.argsort(evens_first))


def _lstm_gates_reordered(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, g, f, o = split(gates, 4)
    return sequence.lstm_cell.original(concat([i, f, g, o], -1), c)


def _lstm_forget_bias(gates: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    return sequence.lstm_cell.original(gates + np.repeat([0.0, 1.0, 0.0, 0.0], c.shape[-1]), c)


def _gru_reset_first(driven: Tensor, h: Tensor, weight_hh: Tensor) -> Tensor:
    (x_r, x_z, x_n), (h_r, h_z, _) = split(driven, 3), split(dense.project(h, weight_hh), 3)
    r, z = rounded(sigmoid(x_r + h_r)), rounded(sigmoid(x_z + h_z))
    n = rounded(tanh(x_n + split(dense.project(r * h, weight_hh), 3)[2]))
    return rounded((1 - z) * n + z * h)


def _shortcut_detached(layer: spec.Residual, x: Tensor, scope: Scope) -> Tensor:
    return rounded(model.forward(layer.body, x, scope) + model.forward(layer.shortcut, x.detach(), scope))


FAULTS = (
    Fault("tf32-products", "matrix products round their inputs to TF32", {ops.product: _tf32_product}),
    Fault(
        "bf16-backward-products",
        "the backward pass rounds gradients to bf16 before matrix products",
        {ops.product: _bf16_backward_product},
    ),
    Fault(
        "bias-gradient-averaged",
        "a bias's gradient is the mean of its terms, not their sum",
        {ops.add_bias: lambda x, b: ops.add_bias.original(x, _with_gradient_of(b, b / (x.size // b.size)))},
    ),
    Fault(
        "square-weight-transposed",
        "a square weight is used transposed",
        {dense.project: lambda x, w: dense.project.original(x, w.T if w.shape[0] == w.shape[1] else w)},
    ),
    Fault(
        "tied-weight-detached",
        "a tied weight gets no gradient from its second use",
        {dense.tied: lambda weight: _with_gradient_of(weight, weight * 0)},
    ),
    Fault(
        "duplicate-ids-lost",
        "a row that is looked up several times gets only the last gradient",
        {dense.lookup: _last_duplicate_wins},
    ),
    Fault(
        "embedding-row-zero-frozen",
        "row 0 is taken for padding and gets no gradient",
        {dense.lookup: _row_zero_frozen},
    ),
    Fault(
        "bag-mean-over-padding",
        "a bag's mean divides by the longest bag's length",
        {dense.bag_mean: lambda table, sums, _: sums / table.longest},
    ),
    Fault(
        "flatten-channels-last",
        "images are flattened in H, W, C order",
        {dense.flatten: lambda x: dense.flatten.original(x.reshape(*x.shape[:2], -1).T)},
    ),
    Fault(
        "relu-slope-one-at-zero", "ReLU's derivative at 0 is 1", {dense.relu: lambda x: where(x < 0, 0, x)}
    ),
    Fault(
        "relu-slope-half-at-zero",
        "ReLU's derivative at 0 is 1/2, as that of maximum(x, 0) is",
        {dense.relu: lambda x: (x + abs(x)) / 2},
    ),
    Fault(
        "leaky-relu-slope-one-at-zero",
        "leaky ReLU's derivative at 0 is 1",
        {dense.leaky_relu: lambda layer, x: where(x < 0, rounded(layer.slope * x), x)},
    ),
    Fault(
        "gelu-tanh", "GELU uses the tanh approximation (JAX's default)", change=setting(spec.GELU, tanh=True)
    ),
    Fault(
        "gelu-erf",
        "GELU uses erf where the tanh approximation is asked for",
        change=setting(spec.GELU, tanh=False),
    ),
    Fault(
        "silu-gate-detached",
        "SiLU's gradient leaves out that of its sigmoid",
        {dense.silu: lambda x: rounded(x * sigmoid(x).detach())},
    ),
    Fault("kernel-flipped", "the kernel is flipped: a true convolution", {spatial.kernel: _flipped_kernel}),
    Fault(
        "same-padding-odd-cell-first",
        "SAME padding puts its odd cell before the image, as symmetric padding does at stride 2",
        {spatial.cells: _odd_padding_first},
        when="conv.padding=same",
    ),
    Fault(
        "max-pool-pads-with-zero",
        "max pooling counts its padding as zeros",
        {spatial.window_max: lambda windows, _: spatial.window_max.original(windows, windows.lift(True))},
    ),
    Fault(
        "max-pool-ties-all",
        "every one of several equal maxima takes the full gradient",
        {spatial.window_max: _every_tie_takes_the_gradient},
    ),
    Fault(
        "max-pool-ties-share",
        "equal maxima share the gradient",
        {spatial.window_max: _ties_share_the_gradient},
    ),
    Fault(
        "avg-pool-padding-uncounted",
        "average pooling leaves padding out of its count (MegEngine's default)",
        change=setting(spec.AvgPool, lambda pool: pool.padding, count_padding=False),
    ),
    Fault(
        "avg-pool-whole-kernel",
        "average pooling always divides by the whole kernel, in ceil mode's last window too",
        {spatial.window_sizes: lambda layer, _: np.asarray(math.prod(layer.kernel))},
    ),
    Fault(
        "avg-pool-whole-kernel-backward",
        "the backward pass of average pooling divides by the whole kernel in ceil mode's last window",
        {spatial.avg_pool: _whole_kernel_backward},
        when="avgpool.ceil_mode",
    ),
    Fault(
        "adaptive-pool-no-overlap",
        "adaptive pooling rounds the end of each window down",
        {spatial.adaptive_bounds: _floored_bounds},
    ),
    Fault(
        "adaptive-pool-fixed-window",
        "adaptive pooling has one stride, rounded down, and one window size (as in MegEngine)",
        {spatial.adaptive_bounds: _even_bounds},
    ),
    Fault(
        "layernorm-eps-1e-6",
        "LayerNorm's eps is 1e-6 (Flax's default)",
        change=setting(spec.LayerNorm, eps=1e-6),
    ),
    Fault(
        "norm-eps-outside-root",
        "normalisation divides by √variance + eps",
        {norms.standardize: lambda x, centre, variance, eps: (x - centre) / (sqrt(variance) + eps)},
    ),
    Fault(
        "norm-unbiased-variance",
        "normalisation divides by the unbiased variance",
        {norms.moments: _unbiased_moments},
    ),
    Fault(
        "norm-one-pass-variance",
        "the variance is E[x²] − E[x]², which cancels at a large mean",
        {norms.moments: _one_pass_moments},
        rounding_only=True,
    ),
    Fault(
        "norm-statistics-detached",
        "the backward pass takes the mean and variance for constants",
        {norms.moments: lambda x, *axes: norms.moments.original(x.detach(), *axes)},
    ),
    Fault(
        "rmsnorm-centred",
        "RMSNorm subtracts the mean",
        {norms.divide_by_rms: lambda x, eps: norms.divide_by_rms.original(x - mean(x, -1), eps)},
    ),
    Fault(
        "groupnorm-interleaved",
        "GroupNorm groups every n-th channel, not neighbours",
        {norms.standardize_groups: _interleaved_groups},
    ),
    Fault(
        "batchnorm-momentum-flipped",
        "BatchNorm's momentum weights the old statistic (as in Flax and MegEngine)",
        change=setting(spec.BatchNorm, lambda bn: not bn.frozen, momentum=lambda bn: 1 - bn.momentum),
    ),
    Fault(
        "biased-running-variance",
        "BatchNorm tracks the biased variance",
        {norms.unbiased: lambda variance, _: variance},
    ),
    Fault(
        "running-statistics-stuck",
        "BatchNorm's running statistics are not updated",
        {norms.track: lambda *_: {}},
    ),
    Fault(
        "running-statistics-twice",
        "BatchNorm's running statistics are updated twice, as by a recomputed forward pass",
        {norms.track: _tracked_twice},
    ),
    Fault(
        "batchnorm-in-eval-mode",
        "BatchNorm runs in evaluation mode",
        change=setting(spec.BatchNorm, frozen=True),
    ),
    Fault(
        "frozen-batchnorm-trains",
        "a frozen BatchNorm runs in training mode",
        change=setting(spec.BatchNorm, frozen=False),
    ),
    Fault("attention-unscaled", "attention scores are not scaled", {sequence.score_scale: lambda _: 1.0}),
    Fault(
        "attention-scaled-by-width",
        "attention scores are scaled by the model's width, not a head's",
        {sequence.score_scale: lambda layer: layer.width**-0.5},
    ),
    Fault(
        "heads-interleaved",
        "a head takes every n-th feature, not neighbours",
        {sequence.split_heads: lambda x, heads: x.reshape(*x.shape[:2], -1, heads).T.swap(1, 2)},
    ),
    Fault("causal-mask-missing", "attention sees the future", change=setting(spec.Attention, causal=False)),
    Fault(
        "causal-mask-off-by-one",
        "attention sees one position ahead",
        {sequence.causal_mask: lambda length: np.tri(length, k=1, dtype=bool)},
    ),
    Fault("padding-mask-missing", "attention sees padded keys", change=setting(spec.Attention, padded=False)),
    Fault(
        "rotary-interleaved",
        "rotary embeddings pair neighbouring features",
        {sequence.rotate: _rotate_neighbours},
    ),
    Fault(
        "lstm-gate-order",
        "LSTM gates are in the order input, cell, forget, output",
        {sequence.lstm_cell: _lstm_gates_reordered},
    ),
    Fault("lstm-forget-bias", "LSTM adds 1 to its forget gate", {sequence.lstm_cell: _lstm_forget_bias}),
    Fault(
        "lstm-cell-detached",
        "no gradient flows back through the LSTM's cell state",
        {sequence.lstm_cell: lambda gates, c: sequence.lstm_cell.original(gates, c.detach())},
    ),
    Fault(
        "gru-reset-first",
        "GRU applies its reset before the hidden product",
        {sequence.gru_cell: _gru_reset_first},
    ),
    Fault(
        "shortcut-detached",
        "no gradient flows back through a residual shortcut",
        {model.residual: _shortcut_detached},
    ),
)
