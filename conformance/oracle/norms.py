"""Normalisation layers."""

from conformance.oracle.arithmetic import Value
from conformance.oracle.formula import formula
from conformance.oracle.ops import add_bias, mean, mean_square, rounded, sqrt, sum_and_magnitude
from conformance.oracle.scope import Scope, per_channel
from conformance.oracle.tensor import Tensor, aligned
from conformance.spec import BatchNorm, GroupNorm, LayerNorm, RMSNorm


@formula
def moments(x: Tensor, *axes: int) -> tuple[Tensor, Tensor]:
    # The variance's derivative by the mean is zero but for rounding. Kernels leave it out and autodiff keeps
    # it, so the mean's error reaches the gradient here or not. Hence this mean is rounded on its own.
    deviation = x - mean(x.detach(), *axes)
    return mean(x, *axes), mean_square(deviation, *axes)


@formula
def standardize(x: Tensor, centre: Tensor, variance: Tensor, eps: float) -> Tensor:
    in_accumulator = x.arithmetic.in_accumulator
    # As far as eps decides the scale, all rows have the same one, and share its rounding.
    one = aligned(x, 1.0)[1].value
    shared = (in_accumulator(one) - one) * eps / (aligned(x, variance)[1].value + eps)
    # Kernels scale x and the centre apart, so each element keeps an error of its size before centring.
    # Its gradient rounds too, which is all that is left where an earlier layer sums it to zero.
    x = x.derive(in_accumulator(x.value), (x, lambda g: in_accumulator(g + g * shared)))
    deviation = sqrt(variance + eps)
    y = (x - centre) / deviation
    # The backward kernel centres x anew, so the variance's gradient has other roundings than y.
    return y.derive(
        y.value,
        (y, lambda g: g),
        (deviation, lambda g: g * (in_accumulator(x.value) - x.value) / deviation.value**2),
    )


def _scale(x: Tensor, gain: Tensor, uncentred: Value | None = None) -> Tensor:
    """The terms of the gain's gradient may cancel, as ahead of another normalisation."""
    x, gain = aligned(x, rounded(gain, 0, x.size // gain.size))
    in_accumulator = x.arithmetic.in_accumulator

    def summed(g: Value) -> Value:
        # A kernel centres x anew for this gradient, with other roundings than the forward pass had.
        anew = x.value if uncentred is None else x.value + (in_accumulator(uncentred) - uncentred)
        total, magnitude = sum_and_magnitude(g * anew, like=gain)
        return total + (in_accumulator(magnitude) - magnitude)

    return x.derive(x.value * gain.value, (x, lambda g: g * gain.value), (gain, summed))


def _uncentred(x: Tensor, width: int, eps: float) -> Value:
    """Each run of `width` elements over its standard deviation."""
    rows = x.reshape(-1, width).value
    return x.xp.reshape(rows / x.xp.sqrt(x.xp.var(rows, axis=-1, keepdims=True) + eps), x.value.shape)


def _per_channel_affine(name: str, x: Tensor, scope: Scope, uncentred: Value | None = None) -> Tensor:
    gain, bias = (per_channel(scope.param(name, role), x) for role in ("weight", "bias"))
    return rounded(add_bias(_scale(x, gain, uncentred), bias))


def layer_norm(layer: LayerNorm, x: Tensor, scope: Scope) -> Tensor:
    y = standardize(x, *moments(x, -1), layer.eps)
    y = _scale(y, scope.param(layer.name), _uncentred(x, x.shape[-1], layer.eps))
    return rounded(add_bias(y, scope.param(layer.name, "bias")))


def rms_norm(layer: RMSNorm, x: Tensor, scope: Scope) -> Tensor:
    return rounded(_scale(divide_by_rms(x, layer.eps), scope.param(layer.name)))


@formula
def divide_by_rms(x: Tensor, eps: float) -> Tensor:
    return x / sqrt(mean_square(x, -1) + eps)


def group_norm(layer: GroupNorm, x: Tensor, scope: Scope) -> Tensor:
    uncentred = _uncentred(x, x.size // x.shape[0] // layer.groups, layer.eps)
    return _per_channel_affine(layer.name, standardize_groups(x, layer.groups, layer.eps), scope, uncentred)


@formula
def standardize_groups(x: Tensor, groups: int, eps: float) -> Tensor:
    grouped = x.reshape(x.shape[0], groups, -1)
    return standardize(grouped, *moments(grouped, -1), eps).reshape(*x.shape)


def batch_norm(layer: BatchNorm, x: Tensor, scope: Scope) -> Tensor:
    if layer.frozen:
        running = (scope.buffers[f"{layer.name}.running_{role}"] for role in ("mean", "var"))
        centre, variance = (per_channel(statistic, x) for statistic in running)
    else:
        centre, variance = moments(x, 0, *range(2, len(x.shape)))
        statistics = centre.detach().reshape(-1), variance.detach().reshape(-1)
        scope.buffers.update(track(layer, scope.buffers, *statistics, x.size // layer.features))
    return _per_channel_affine(layer.name, standardize(x, centre, variance, layer.eps), scope)


@formula
def track(
    layer: BatchNorm, buffers: dict[str, Tensor], centre: Tensor, variance: Tensor, count: int
) -> dict[str, Tensor]:
    """The buffers after a batch."""
    observed = {f"{layer.name}.running_mean": centre, f"{layer.name}.running_var": unbiased(variance, count)}
    updated = {
        name: rounded((1 - layer.momentum) * buffers[name] + layer.momentum * statistic)
        for name, statistic in observed.items()
    }
    counter = f"{layer.name}.num_batches_tracked"
    return updated | ({counter: buffers[counter] + 1} if counter in buffers else {})


@formula
def unbiased(variance: Tensor, count: int) -> Tensor:
    return variance * count / (count - 1)
