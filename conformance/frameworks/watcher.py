"""What a recording can see of a step by itself. Of JAX and plain arrays, the user hands most over."""

import math
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import Struct

from conformance.errors import InputError
from conformance.frameworks.gradient_precision import head_of, narrow_format
from conformance.frameworks.param_groups import KINDS, ParamGroup, read_groups
from conformance.frameworks.trees import array_leaves, params_of
from conformance.spec import Layer
from conformance.spec.precision import PrecisionName
from conformance.tensors.arrays import is_array, real_tensor
from conformance.tensors.names import without_wrappers
from conformance.tensors.profiles import stored_profile
from conformance.tensors.tensor import Array, LazyTensor, Tensors
from conformance.tensors.values import copied, norm

# What each field is stored as. The two moments have Adam's names, whichever optimizer keeps them.
OPTAX_SLOTS = {alias: alias for kind in KINDS.values() for alias in kind.slot_aliases} | {
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "trace": "momentum_buffer",
    "sum_of_squares": "sum",
    "e_g": "square_avg",
    "e_x": "acc_delta",
}


class Activation(Struct, frozen=True, omit_defaults=True):
    name: str
    kind: str = ""  # the module's class
    layer: Layer | None = None  # where the oracle has its formula; then its input is stored too


@dataclass
class WatchedStep:
    """Since the last step. All of it is copied."""

    grads: Tensors = field(default_factory=dict)
    first_heads: dict[str, Array] = field(default_factory=dict)  # of each gradient, before any accumulation
    updates: int = 0  # calls of the optimizer
    groups: tuple[ParamGroup, ...] | None = None
    handed_norm: float | None = None  # of all gradients, as the optimizer got them
    precision: PrecisionName | None = None
    allowed: PrecisionName | None = None  # by the switches, for products of float32
    dropout: list[str] = field(default_factory=list)
    activations: dict[str, Activation] = field(default_factory=dict)
    ran: dict[str, None] = field(default_factory=dict)  # the modules, as they first ended
    outputs: Tensors = field(default_factory=dict)  # profiles
    inputs: Tensors = field(default_factory=dict)
    has_kinks: bool = False
    near_kink: bool = False

    def keep(self, name: str, gradient: LazyTensor) -> None:
        self.grads[name] = gradient
        if name not in self.first_heads and gradient.dtype == np.float32:
            self.first_heads[name] = head_of(gradient)

    def narrowest(self) -> PrecisionName | None:
        return self.precision or narrow_format(self.first_heads.values()) or self.allowed


class Watcher:
    """Of no module, so it sees nothing. Each framework's watcher adds what it can see."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model = model
        self.optimizer = optimizer
        self.params: dict[str, Any] = {}  # those that hold their own gradients
        self.outside: dict[str, Any] = {}  # those of them that only the optimizer holds
        self.capturing = False  # activations, which are kept of the first step only
        self.seen = WatchedStep()

    def attach(self, stack: ExitStack, *, activations: bool) -> None:
        if activations:
            raise InputError("only PyTorch and MegEngine modules can be hooked; pass step(activations=...)")

    def kernels(self) -> str:
        return ""

    def generators(self) -> Tensors:
        return {}

    def slots(self, params: Collection[str]) -> Tensors:
        return {}

    def live_dropout(self) -> Iterable[str]:
        return ()

    def take(self) -> WatchedStep:
        self.capturing = False
        seen, self.seen = self.seen, WatchedStep()
        seen.dropout = list(self.live_dropout()) or seen.dropout
        return seen


class ModuleWatcher(Watcher):
    """What PyTorch and MegEngine share: parameters that hold their gradient, and optimizers with groups."""

    def __init__(self, model: Any, optimizer: Any, outside: dict[str, Any] | None = None) -> None:
        super().__init__(model, optimizer)
        self.outside = outside or outside_params(model, optimizer)
        self.params = without_wrappers(model.named_parameters()) | self.outside
        self.names = {id(param): name for name, param in self.params.items()}
        if optimizer is not None:
            if not hasattr(optimizer, "param_groups"):
                raise InputError(
                    f"record: a {type(optimizer).__name__} is not one optimizer; "
                    "for several, give none and state their groups in settings="
                )
            if len(self.outside) == len(set(map(id, params_of(optimizer)))):
                raise InputError(f"the {type(optimizer).__name__} holds none of the model's parameters")

    def keep_gradient(self, name: str) -> None:
        if self.params[name].grad is not None:
            self.seen.keep(name, copied(real_tensor(name, self.params[name].grad)))

    def before_update(self, *, is_handed: bool = True) -> None:
        """Settings are read here, as a scheduler changes them right after."""
        seen = self.seen
        seen.groups = read_groups(self.optimizer, self.names)
        handed = {name: param.grad for name, param in self.params.items() if param.grad is not None}
        if seen.grads and is_handed:  # or a closure is yet to compute them
            seen.handed_norm = math.hypot(*(norm(real_tensor(*each)) for each in handed.items()))
        for name in handed.keys() - seen.grads.keys():
            self.keep_gradient(name)

    def keep_output(self, activation: Activation, output: Any) -> bool:
        """Whether it was kept. Of a module that runs several times, the first call counts."""
        name = activation.name
        if not self.capturing or name in self.seen.activations:
            return False
        array = next((leaf.value for leaf in array_leaves([output])), None)
        if array is not None:
            self.seen.outputs[name] = stored_profile(real_tensor(name, array))
            self.seen.activations[name] = activation
        return array is not None


def slots_of(params: dict[str, Any], state: Any) -> Tensors:
    return {
        f"{name}/{slot}": real_tensor(name, np.float64(x) if isinstance(x, int | float) else x)
        for name, param in params.items()
        for slot, x in state.get(param, {}).items()
        if is_array(x) or isinstance(x, int | float)
    }


def outside_params(model: Any, optimizer: Any) -> dict[str, Any]:
    """What the optimizer trains and the module does not hold, such as a learned weight of the loss."""
    held = params_of(optimizer)
    own = set(map(id, model.parameters())) if held else set()
    return {f"optimizer.{index}": x for index, x in enumerate(x for x in held if id(x) not in own)}


def optax_slots(opt_state: object, params: Collection[str]) -> Tensors:
    """The moments, sums and counts, wherever in a chain they are."""
    found = {leaf.name: leaf.value for leaf in array_leaves(opt_state)}
    slots = {}
    for name, value in found.items():
        path = name.split(".")
        for at, part in enumerate(path):  # a module may have a field's name too
            if part in OPTAX_SLOTS and (param := ".".join(path[at + 1 :])) in params:
                slots[f"{param}/{OPTAX_SLOTS[part]}"] = real_tensor(name, value)
                if (count := ".".join([*path[:at], "count"])) in found:
                    slots[f"{param}/step"] = real_tensor(count, found[count])
                break
    return slots
