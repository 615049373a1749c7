"""Watches a PyTorch module and its optimizer through hooks, which change no value."""

import platform
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.optim.optimizer as optimizers  # not its hooks, which a version that we refuse may lack
from packaging.version import Version
from torch import nn

from conformance import spec
from conformance.errors import InputError
from conformance.frameworks.torch import formats, generators
from conformance.frameworks.trees import params_of
from conformance.frameworks.watcher import Activation, ModuleWatcher, WatchedStep, slots_of
from conformance.spec.precision import PrecisionName
from conformance.tensors.arrays import real_tensor
from conformance.tensors.names import without_wrappers
from conformance.tensors.tensor import Tensors
from conformance.tensors.values import copied

OLDEST_TORCH = "2.4"
_NARROW: dict[torch.dtype, PrecisionName] = {torch.bfloat16: "bf16-autocast", torch.float16: "fp16-autocast"}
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
    """The hooks on modules are global ones. A module's own would go into its copies and pickles."""

    def __init__(self, model: nn.Module, optimizer: Any, outside: dict[str, Any] | None = None) -> None:
        if Version(torch.__version__).release < Version(OLDEST_TORCH).release:
            raise InputError(f"record needs PyTorch {OLDEST_TORCH} or newer, and this is {torch.__version__}")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise InputError("record: a lazy module has no weights yet; run one forward pass first")
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = optimizer.optimizer  # Accelerate's and Lightning's only hand on to it
        super().__init__(model, optimizer, outside)
        self._modules = without_wrappers(model.named_modules())
        self._module_names = {id(module): name for name, module in self._modules.items()}
        self._outermost: nn.Module | None = None  # the module whose forward pass is under way
        self._devices = {each.device for each in self.params.values()}
        self._random_states: dict[str, torch.Tensor] = {}  # at its start, if it is one of training
        self._open_updates = 0  # more than one inside a subclass's super().step()
        self._updated: set[int] = set()  # a later backward pass, as of a GAN's generator, is not for these
        self._keep_eagerly = torch.compiler.disable(self._keep_gradients)

    def attach(self, stack: ExitStack, *, activations: bool) -> None:
        self.capturing = activations
        eager = torch.compiler.disable  # a compiled step would trace the hooks
        for name, param in self.params.items():
            if param.requires_grad or (param.is_floating_point() and not param.is_inference()):
                trains = param.requires_grad
                param.requires_grad = True  # it may be thawed later, and takes no hook while it is frozen
                hook = eager(partial(self._after_backward, [name]))
                stack.enter_context(param.register_post_accumulate_grad_hook(hook))
                param.requires_grad = trains
        if self.optimizer is not None:
            stack.enter_context(self.optimizer.register_step_pre_hook(eager(self._before_step)))
        # Of any optimizer, as there may be several.
        stack.enter_context(optimizers.register_optimizer_step_post_hook(eager(self._after_step)))
        hooks = nn.modules.module
        stack.enter_context(hooks.register_module_forward_pre_hook(self._before_forward))
        stack.enter_context(hooks.register_module_forward_hook(self._after_forward, always_call=True))
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    def kernels(self) -> str:
        accelerators = sorted({each.type for each in self._devices} - {"cpu"})
        return " ".join([platform.machine(), torch.backends.cpu.get_cpu_capability(), *accelerators])

    def generators(self) -> Tensors:
        return {name: real_tensor(name, x) for name, x in generators.states_on(self._devices).items()}

    def slots(self, params: Collection[str]) -> Tensors:
        return slots_of(self.params, getattr(self.optimizer, "state", {}))

    def take(self) -> WatchedStep:
        self._open_updates, self._updated = 0, set()
        return super().take()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.seen.updates += not self._open_updates
        self._open_updates += 1
        # A step() around another may yet clip the gradients, and a fused kernel unscale them.
        kind, base = type(optimizer), torch.optim.Optimizer
        is_plain = base in kind.__bases__ or kind.step.__module__.startswith("torch.")
        self.before_update(is_handed=is_plain and getattr(optimizer, "grad_scale", None) is None)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._open_updates -= optimizer is self.optimizer
        self._updated |= set(map(id, params_of(optimizer)))

    def _after_backward(self, names: Iterable[str], _: object) -> None:
        # DDP and FSDP reduce in a callback at the end of backward. One that another queues runs later.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(partial(self._keep_eagerly, names)))

    def _keep_gradients(self, names: Iterable[str]) -> None:
        seen = self.seen
        if not seen.grads:  # here, as the mode may have changed by the step's end
            live = [name or "the model" for name, module in self._modules.items() if _drops(module)]
            seen.dropout = live or seen.dropout
            seen.allowed = formats.precision_of(self._modules.values())
        for name in names:
            if id(self.params[name]) not in self._updated:
                self.keep_gradient(name)

    def _is_watched(self, module: nn.Module) -> bool:
        # Compiled code must come out as it does without the hooks.
        return not torch.compiler.is_compiling() and id(module) in self._module_names

    def _before_forward(self, module: nn.Module, _: object) -> None:
        if self._is_watched(module) and self._outermost is None:
            self._outermost = module
            self._devices |= {x.device for x in islice(module.parameters(), 1)}  # a trainer moves it late
            self._random_states = generators.states_on(self._devices) if torch.is_grad_enabled() else {}

    def _after_forward(self, module: nn.Module, inputs: tuple[Any, ...], output: object) -> None:
        if not self._is_watched(module):
            return
        is_outermost = module is self._outermost
        self._outermost = None if is_outermost else self._outermost
        if not self._random_states or output is None:
            return
        seen = self.seen
        seen.ran.setdefault(self._module_names[id(module)])
        outputs = [each for each in torch.utils._pytree.tree_leaves(output) if torch.is_tensor(each)]
        for each in outputs:
            seen.precision = seen.precision or _NARROW.get(each.dtype)
        if self.capturing and (name := self._module_names[id(module)]) and torch.is_grad_enabled():
            with suppress(InputError):  # under vmap, for one, an output has no values of its own
                self._keep_layer(name, module, inputs, output)
        if is_outermost:
            states = generators.states_on(self._devices)
            if not (seen.dropout or all(x.equal(states[name]) for name, x in self._random_states.items())):
                seen.dropout = ["the forward pass, which draws random numbers"]
            self._watch_shards(outputs)

    def _watch_shards(self, outputs: list[torch.Tensor]) -> None:
        """FSDP sets their gradients itself, so their own hooks never run."""
        shards = [name for name, param in self.params.items() if hasattr(param, "full_tensor")]
        for output in outputs if shards else ():
            if output.requires_grad:
                output.register_hook(partial(self._after_backward, shards))

    def _keep_layer(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: object) -> None:
        kind, layer = type(module).__name__, None
        if kind in _LAYERS and inputs and torch.is_tensor(inputs[0]) and inputs[0].numel() <= _LARGEST_INPUT:
            with suppress(InputError, AttributeError):
                layer = _LAYERS[kind](name, module)
        if self.keep_output(Activation(name, kind, layer), output) and layer:
            self.seen.inputs[name] = copied(real_tensor(name, inputs[0]))


def epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _drops(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return bool(module.training and module.p)
    return isinstance(module, nn.MultiheadAttention | nn.RNNBase) and bool(module.training and module.dropout)
