"""Faults of layers."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.oracle import attention, backward, dense, model, norms, ops, sequence, spatial
from conformance.oracle.ops import concat, gather, maximum, mean, rounded, sigmoid, split, sqrt, tanh, where
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Array
from conformance.spec.windows import Windows

_ATTENTION = (spec.Attention, spec.Attend)


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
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


def _every_tie_takes_the_gradient(windows: Tensor, inside: Tensor) -> Tensor:
    peaks = spatial.window_max.original(windows, inside)
    # Values that differ by less than a rounding may come out equal, and then each counts.
    rivals = where(inside, windows, -math.inf)
    ties = where(rivals < ops.minimum(peaks, rounded(peaks.detach())), 0, 1)
    return with_gradient_of(peaks, (windows * ties).sum(-2))


def _ties_share_the_gradient(windows: Tensor, inside: Tensor) -> Tensor:
    ties, peaks = ops.ties(windows, inside), spatial.window_max.original(windows, inside)
    return with_gradient_of(peaks, (windows * ties).sum(-2) / ties.sum(-2))


def _whole_kernel_backward(layer: spec.AvgPool, x: Tensor) -> Tensor:
    y = spatial.avg_pool.original(layer, x)
    if not layer.count_padding:
        return y
    sizes = spatial.window_sizes(layer, layer.windows(x.shape[2:])).reshape(y.shape[2:])
    return with_gradient_of(y, y * (sizes / math.prod(layer.kernel)))


def _floored_bounds(length: int, count: int) -> tuple[Array, Array]:
    edges = np.arange(count + 1) * length // count
    return edges[:-1], np.maximum(edges[1:], edges[:-1] + 1)


def _even_bounds(length: int, count: int) -> tuple[Array, Array]:
    starts = np.arange(count) * (length // count)
    return starts, starts + length - starts[-1]


def _first_bias_as_constant(y: Tensor, bias: Tensor) -> Tensor:
    if len(y.shape) != 4:
        return spatial.add_transposed_bias.original(y, bias)
    return y + rounded(gather(bias.detach(), np.zeros(1, int)))


def _unbiased_moments(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    centre, variance = norms.moments.original(x, *axes)
    return centre, norms.unbiased.original(variance, x.size // centre.size)


def _one_pass_moments(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    centre = mean(x, *axes)
    x = ops.rounded_gradient(x, 0)  # each element's share cancels against the centre's
    return centre, maximum(mean(x * x, *axes) - centre * centre, 0)


def _run_twice(layers: spec.Model, x: Tensor, scope: Scope) -> Tensor:
    model.forward(layers, x, replace(scope, masks={}, routings=[]))
    return model.forward(layers, x, scope)


def _interleaved_groups(x: Tensor, groups: int, eps: float) -> Tensor:
    batch, channels = x.shape[:2]
    regrouped = x.reshape(batch, channels // groups, groups, -1).swap(1, 2)
    y = norms.standardize_groups.original(regrouped, groups, eps)
    return y.swap(1, 2).reshape(*x.shape)


def _rotate_neighbours(x: Tensor, base: float) -> Tensor:
    evens_first = np.arange(x.shape[-1]).reshape(-1, 2).T.ravel()
    return gather(attention.rotate.original(gather(x, evens_first), base), np.argsort(evens_first))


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


FAULTS = {
    "tf32-products": Fault("matrix products round their inputs to TF32", {ops.product: _tf32_product}),
    "bf16-backward-products": Fault(
        "the backward pass rounds gradients to bf16 before matrix products",
        {ops.product: _bf16_backward_product},
    ),
    "bias-gradient-averaged": Fault(
        "a bias's gradient is the mean of its terms, not their sum",
        {ops.add_bias: lambda x, b: ops.add_bias.original(x, with_gradient_of(b, b / (x.size // b.size)))},
    ),
    "transposed-bias-constant": Fault(
        "a 2-D transposed convolution adds its first bias to every channel, as a constant",
        {spatial.add_transposed_bias: _first_bias_as_constant},
    ),
    "square-weight-transposed": Fault(
        "a square weight is used transposed",
        {dense.project: lambda x, w: dense.project.original(x, w.T if w.shape[0] == w.shape[1] else w)},
    ),
    "tied-weight-detached": Fault(
        "a tied weight gets no gradient from its second use",
        {dense.tied: lambda weight: with_gradient_of(weight, weight * 0)},
    ),
    "duplicate-ids-lost": Fault(
        "a row that is looked up several times gets only the last gradient",
        {dense.lookup: _last_duplicate_wins},
    ),
    "embedding-row-zero-frozen": Fault(
        "row 0 is taken for padding and gets no gradient", {dense.lookup: _row_zero_frozen}
    ),
    "bag-mean-over-padding": Fault(
        "a bag's mean divides by the longest bag's length",
        {dense.bag_mean: lambda table, sums, _: sums / table.longest},
    ),
    "flatten-channels-last": Fault(
        "images are flattened in H, W, C order",
        {dense.flatten: lambda x: dense.flatten.original(x.reshape(*x.shape[:2], -1).T)},
    ),
    "relu-slope-one-at-zero": Fault(
        "ReLU's derivative at 0 is 1", {dense.relu: lambda x: where(x < 0, 0, x)}
    ),
    "relu-slope-half-at-zero": Fault(
        "ReLU's derivative at 0 is 1/2, as that of maximum(x, 0) is", {dense.relu: lambda x: (x + abs(x)) / 2}
    ),
    "leaky-relu-slope-one-at-zero": Fault(
        "leaky ReLU's derivative at 0 is 1",
        {dense.leaky_relu: lambda layer, x: where(x < 0, rounded(layer.slope * x), x)},
    ),
    "gelu-tanh": Fault(
        "GELU uses the tanh approximation (JAX's default)", change=setting(spec.GELU, tanh=True)
    ),
    "gelu-erf": Fault(
        "GELU uses erf where the tanh approximation is asked for", change=setting(spec.GELU, tanh=False)
    ),
    "silu-gate-detached": Fault(
        "SiLU's gradient leaves out that of its sigmoid",
        {dense.silu: lambda x: rounded(x * sigmoid(x).detach())},
    ),
    "kernel-flipped": Fault("the kernel is flipped: a true convolution", {spatial.kernel: _flipped_kernel}),
    "same-padding-odd-cell-first": Fault(
        "SAME padding puts its odd cell before the image, as symmetric padding does at stride 2",
        {spatial.cells: _odd_padding_first},
        when="conv.padding=same",
    ),
    "max-pool-pads-with-zero": Fault(
        "max pooling counts its padding as zeros",
        {spatial.window_max: lambda windows, _: spatial.window_max.original(windows, windows.lift(True))},
    ),
    "max-pool-ties-all": Fault(
        "every one of several equal maxima takes the full gradient",
        {spatial.window_max: _every_tie_takes_the_gradient},
    ),
    "max-pool-ties-share": Fault(
        "equal maxima share the gradient", {spatial.window_max: _ties_share_the_gradient}
    ),
    "avg-pool-padding-uncounted": Fault(
        "average pooling leaves padding out of its count (MegEngine's default)",
        change=setting(spec.AvgPool, lambda pool: pool.padding, count_padding=False),
    ),
    "avg-pool-whole-kernel": Fault(
        "average pooling always divides by the whole kernel, in ceil mode's last window too",
        {spatial.window_sizes: lambda layer, _: np.asarray(math.prod(layer.kernel))},
    ),
    "avg-pool-whole-kernel-backward": Fault(
        "the backward pass of average pooling divides by the whole kernel in ceil mode's last window",
        {spatial.avg_pool: _whole_kernel_backward},
        when="avgpool.ceil_mode",
    ),
    "adaptive-pool-no-overlap": Fault(
        "adaptive pooling rounds the end of each window down", {spatial.adaptive_bounds: _floored_bounds}
    ),
    "adaptive-pool-fixed-window": Fault(
        "adaptive pooling has one stride, rounded down, and one window size (as in MegEngine)",
        {spatial.adaptive_bounds: _even_bounds},
    ),
    "layernorm-eps-1e-6": Fault(
        "LayerNorm's eps is 1e-6 (Flax's default)", change=setting(spec.LayerNorm, eps=1e-6)
    ),
    "norm-eps-outside-root": Fault(
        "normalisation divides by √variance + eps",
        {norms.standardize: lambda x, centre, variance, eps: (x - centre) / (sqrt(variance) + eps)},
    ),
    "norm-unbiased-variance": Fault(
        "normalisation divides by the unbiased variance", {norms.moments: _unbiased_moments}
    ),
    "norm-one-pass-variance": Fault(
        "the variance is E[x²] − E[x]², which cancels at a large mean",
        {norms.moments: _one_pass_moments},
        rounding_only=True,
    ),
    "norm-statistics-detached": Fault(
        "the backward pass takes the mean and variance for constants",
        {norms.moments: lambda x, *axes: norms.moments.original(x.detach(), *axes)},
    ),
    "rmsnorm-centred": Fault(
        "RMSNorm subtracts the mean",
        {norms.divide_by_rms: lambda x, eps: norms.divide_by_rms.original(x - mean(x, -1), eps)},
    ),
    "groupnorm-interleaved": Fault(
        "GroupNorm groups every n-th channel, not neighbours", {norms.standardize_groups: _interleaved_groups}
    ),
    "batchnorm-momentum-flipped": Fault(
        "BatchNorm's momentum weights the old statistic (as in Flax and MegEngine)",
        change=setting(spec.BatchNorm, lambda bn: not bn.frozen, momentum=lambda bn: 1 - bn.momentum),
    ),
    "biased-running-variance": Fault(
        "BatchNorm tracks the biased variance", {norms.unbiased: lambda variance, _: variance}
    ),
    "running-statistics-stuck": Fault(
        "BatchNorm's running statistics are not updated", {norms.track: lambda *_: {}}
    ),
    "running-statistics-twice": Fault(
        "BatchNorm's running statistics are updated twice, as by a recomputed forward pass",
        {backward.forward_pass: _run_twice},
        when="batchnorm",
    ),
    "batchnorm-in-eval-mode": Fault(
        "BatchNorm runs in evaluation mode", change=setting(spec.BatchNorm, frozen=True)
    ),
    "frozen-batchnorm-trains": Fault(
        "a frozen BatchNorm runs in training mode", change=setting(spec.BatchNorm, frozen=False)
    ),
    "attention-unscaled": Fault("attention scores are not scaled", {attention.score_scale: lambda *_: 1.0}),
    "attention-scaled-by-width": Fault(
        "attention scores are scaled by the model's width, not a head's",
        {attention.score_scale: lambda heads, size: (heads * size) ** -0.5},
    ),
    "heads-interleaved": Fault(
        "a head takes every n-th feature, not neighbours",
        {attention.split_heads: lambda x, heads: x.reshape(*x.shape[:2], -1, heads).T.swap(1, 2)},
    ),
    "causal-mask-missing": Fault("attention sees the future", change=setting(_ATTENTION, causal=False)),
    "causal-mask-off-by-one": Fault(
        "attention sees one position ahead",
        {attention.causal_mask: lambda length: np.tri(length, k=1, dtype=bool)},
    ),
    "padding-mask-missing": Fault("attention sees padded keys", change=setting(_ATTENTION, padded=False)),
    "rotary-interleaved": Fault(
        "rotary embeddings pair neighbouring features", {attention.rotate: _rotate_neighbours}
    ),
    "lstm-gate-order": Fault(
        "LSTM gates are in the order input, cell, forget, output", {sequence.lstm_cell: _lstm_gates_reordered}
    ),
    "lstm-forget-bias": Fault("LSTM adds 1 to its forget gate", {sequence.lstm_cell: _lstm_forget_bias}),
    "lstm-cell-detached": Fault(
        "no gradient flows back through the LSTM's cell state",
        {sequence.lstm_cell: lambda gates, c: sequence.lstm_cell.original(gates, c.detach())},
    ),
    "gru-reset-first": Fault(
        "GRU applies its reset before the hidden product", {sequence.gru_cell: _gru_reset_first}
    ),
    "shortcut-detached": Fault(
        "no gradient flows back through a residual shortcut", {model.residual: _shortcut_detached}
    ),
}
