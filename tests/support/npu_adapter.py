"""The torch adapter on the Python device, with more modes. Each is `eager` or `fused` on a damaged device."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

from conformance.adapter import Mode
from conformance.adapters.torch import ADAPTER as TORCH


def _without_bias_gradient(op, *args):
    x, weight, bias = op(*args)
    return x, weight, bias * 0


def _as_if_dense(op, a, b):
    return op(*(x.as_strided(x.shape, (x.shape[1], 1)) for x in (a, b)))


def _biased_running_variance(op, x, weight, bias, mean, variance, training, momentum, eps):
    result = op(x, weight, bias, mean, variance, training, momentum, eps)
    axes = [axis for axis in range(x.ndim) if axis != 1]
    variance += momentum * (x.var(axes, correction=0) - x.var(axes))
    return result


def _stale_second_moment(op, params, grads, first, second, *rest, **options):
    op(params, grads, first, [x.clone() for x in second], *rest, **options)


def _rough_root(op, xs):
    return [x * (1 + 1.2e-6) for x in op(xs)]


def _off_by(share):
    return lambda op, *args, **options: op(*args, **options) * (1 + share)


def _missing(op, *args, **options):
    raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the 'npu' backend.")


KERNELS = {
    "forward": {"gelu": lambda op, x, **_: op(x, approximate="tanh")},
    "backward": {"native_layer_norm_backward": _without_bias_gradient},
    "optimizer": {"_foreach_lerp_": lambda op, xs, ends, weight: op(xs, ends, 1 - weight)},
    "fused-slot": {"_fused_adamw_": _stale_second_moment},
    "strided": {"mm": _as_if_dense},
    "slight": {"_log_softmax_backward_data": _off_by(1e-3)},
    "statistics": {"native_batch_norm": _biased_running_variance},
    "no-scaler": {"_amp_foreach_non_finite_check_and_unscale_": _missing},
}
KERNELS["two"] = KERNELS["slight"] | KERNELS["optimizer"]
# The second differs from its replay too, but by too little to fail a case.
KERNELS["bystander"] = KERNELS["optimizer"] | {"_foreach_sqrt": _rough_root}
OTHERS = ("wrong-rate", "no-float64", "no-autocast")

_damage = ExitStack()


def _build(case, mode, device):
    import python_device
    import torch

    from conformance.adapters.torch import abilities

    _damage.close()
    for probe in (abilities._lacks_dtype, abilities._lacks_autocast, abilities._lacks_scaler):
        probe.cache_clear()
    _damage.enter_context(patch.dict(python_device.KERNELS, KERNELS.get(mode.removeprefix("ddp_"), {})))
    if mode == "no-float64":
        _damage.enter_context(patch.object(python_device, "MISSING", {torch.float64}))
    if mode == "no-autocast":
        _damage.enter_context(patch.object(python_device.MODULE, "get_amp_supported_dtype", list))
    if mode in KERNELS or mode in OTHERS:
        trainer = TORCH.build(case, "fused" if mode.startswith("fused") else "eager", device)
        if mode == "wrong-rate":  # every kernel is right
            trainer.optimizer.register_step_pre_hook(lambda it, *_: it.param_groups[0].update(lr=0.5))
        return trainer
    return TORCH.build(case, "ddp" if mode == "ddp_backward" else mode, device)


def _open_device(device):
    import python_device  # noqa: F401 - only in the worker

    return TORCH.open_device(device)


ADAPTER = replace(
    TORCH,
    build=_build,
    open_device=_open_device,
    modes=(
        *TORCH.modes,
        Mode("ddp_backward", processes=2, sample=()),
        *(Mode(name, sample=()) for name in (*KERNELS, *OTHERS)),
    ),
)
