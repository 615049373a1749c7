"""Watches a PyTorch module and its optimizer through hooks, which change no value."""

import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from conformance import spec
from conformance.errors import InputError
from conformance.recording.stored import Activation
from conformance.recording.values import copied, real_tensor, without_wrappers
from conformance.recording.watcher import ModuleWatcher
from conformance.spec.tensors import Tensors

_LARGEST_INPUT = 1 << 20  # elements of a layer's input that are worth keeping to run the layer again


def _conv(name: str, m: Any) -> spec.Layer:
    sizes = (m.in_channels, m.out_channels, m.kernel_size)
    return spec.Conv(name, *sizes, m.stride[0], m.padding[0], m.dilation[0], m.groups, m.bias is not None)


def _batch_norm(name: str, m: Any) -> spec.Layer:
    return spec.BatchNorm(name, m.num_features, m.eps, frozen=not m.training)


# By class name. These may misread a module: an entry is trusted only if it reproduces the output.
_LAYERS: dict[str, Callable[[str, Any], spec.Layer]] = {
    "Linear": lambda name, m: spec.Linear(name, m.in_features, m.out_features, m.bias is not None),
    "Conv1d": _conv,
    "Conv2d": _conv,
    "BatchNorm1d": _batch_norm,
    "BatchNorm2d": _batch_norm,
    "LayerNorm": lambda name, m: spec.LayerNorm(name, m.normalized_shape[-1], m.eps),
    "RMSNorm": lambda name, m: spec.RMSNorm(name, m.normalized_shape[-1], m.eps),
    "GroupNorm": lambda name, m: spec.GroupNorm(name, m.num_channels, m.eps, m.num_groups),
    "LeakyReLU": lambda _, m: spec.LeakyReLU(m.negative_slope),
    "GELU": lambda _, m: spec.GELU(tanh=m.approximate == "tanh"),
    "GELUActivation": lambda *_: spec.GELU(),
    "NewGELUActivation": lambda *_: spec.GELU(tanh=True),
}


class TorchWatcher(ModuleWatcher):
    def attach(self, stack: ExitStack, *, activations: bool) -> None:
        self.torch: Any = sys.modules["torch"]
        self.capturing = activations
        for name, param in self.params.items():
            if param.requires_grad:
                stack.enter_context(
                    param.register_post_accumulate_grad_hook(partial(self._accumulated, name))
                )
        if self.optimizer is not None:
            stack.enter_context(self.optimizer.register_step_pre_hook(lambda *_: self.before_update()))
        if not isinstance(self.model, self.torch.jit.ScriptModule):  # it takes no hooks
            stack.enter_context(self.model.register_forward_pre_hook(self._before_forward))
            stack.enter_context(self.model.register_forward_hook(self._after_forward))
        for name, module in without_wrappers(self.model.named_modules()).items() if activations else ():
            if name:
                stack.enter_context(module.register_forward_hook(partial(self._computed, name)))

    def slots(self, params: Collection[str]) -> Tensors:
        return self.slots_of(getattr(self.optimizer, "state", {}))

    def live_dropout(self) -> Iterable[str]:
        return ()  # the mode may change between a forward pass and the step's end, so that pass looks

    def _accumulated(self, name: str, _: object) -> None:
        # DDP averages gradients in a callback at the end of backward. One that another queues runs later.
        queue = self.torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(lambda: self.keep_gradient(name)))

    def _before_forward(self, *_: object) -> None:
        self._random_state = self.torch.get_rng_state()

    def _after_forward(self, *_: object) -> None:
        torch, seen = self.torch, self.seen
        if not torch.is_grad_enabled():
            return
        modules = without_wrappers(self.model.named_modules())
        seen.dropout = [name or "the model" for name, module in modules.items() if self._drops(module)]
        if not (seen.dropout or torch.equal(self._random_state, torch.get_rng_state())):
            seen.dropout = ["the forward pass, which draws random numbers"]
        device = next(iter(self.params.values())).device.type
        if torch.is_autocast_enabled(device):
            is_half = torch.get_autocast_dtype(device) == torch.float16
            seen.precision = "fp16-autocast" if is_half else "bf16-autocast"

    def _drops(self, module: Any) -> bool:
        nn = self.torch.nn
        if isinstance(module, nn.modules.dropout._DropoutNd):
            return bool(module.training and module.p)
        return isinstance(module, nn.MultiheadAttention | nn.RNNBase) and bool(
            module.training and module.dropout
        )

    def _computed(self, name: str, module: Any, inputs: tuple[Any, ...], output: object) -> None:
        if not (self.capturing and self.torch.is_grad_enabled()):
            return
        kind, layer = type(module).__name__, None
        if (
            kind in _LAYERS
            and inputs
            and self.torch.is_tensor(inputs[0])
            and inputs[0].numel() <= _LARGEST_INPUT
        ):
            with suppress(InputError, AttributeError):
                layer = _LAYERS[kind](name, module)
        if self.keep_output(Activation(name, kind, layer), output) and layer:
            self.seen.inputs[name] = copied(real_tensor(name, inputs[0]))
