"""What every adapter would otherwise repeat. All of it is bookkeeping: the arithmetic is the framework's."""

import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from conformance import spec
from conformance.adapter import Unsupported
from conformance.errors import InputError, unknown
from conformance.spec import Array, Arrays, Batch, Case, Injection, MicroBatch, State, StepResult

from .layers import array_names, joined
from .units import Unit
from .unsupported import translation_of

__all__ = [
    "Network", "Pass", "StateByName", "Translations", "features_of", "groups", "refusals", "renamed",
    "step_result", "translate", "with_injections",
]  # fmt: skip

Translations = Mapping[type, Callable[..., Any]]
"""The framework's class, or a function, for each class of the spec. It takes the fields that it names."""


@dataclass(frozen=True)
class _Renamed:
    function: Callable[..., Any]
    fields: Mapping[str, str]  # by the function's parameter

    def __call__(self, *leading: Any, **arguments: Any) -> Any:
        return self.function(*leading, **arguments)


def renamed(function: Callable[..., Any], /, **fields: str) -> Callable[..., Any]:
    """A translation whose parameters have other names than the spec's fields: `renamed(Adam, b1="beta1")`."""
    own = inspect.signature(function).parameters
    for name in fields:
        if name not in own:
            raise unknown(f"parameter of {getattr(function, '__name__', function)}", name, own)
    return _Renamed(function, fields)


def _parameters(kind: type, entry: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those of a translation, in order, under the names that the spec would give them."""
    function, fields = (entry.function, entry.fields) if isinstance(entry, _Renamed) else (entry, {})
    known = [field.name for field in msgspec.structs.fields(kind)]
    for field in fields.values():
        if field not in known:
            raise unknown(f"field of {kind.__name__}", field, known)
    try:
        own = inspect.signature(function).parameters
    except ValueError:  # a function written in C need not tell its parameters, and then gets no fields
        return {}
    return {fields.get(name, name): parameter for name, parameter in own.items()}


def translate(part: Any, table: Translations, *leading: Any) -> Any:
    """Calls the table's entry for a layer, loss or optimizer, with `leading` and then the fields by name.

    A field that is None leaves its parameter at the default, if that has one.
    """
    entry, fields, arguments = translation_of(part, table), msgspec.structs.asdict(part), {}
    for field, p in list(_parameters(type(part), entry).items())[len(leading) :]:
        required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if field in fields and (required or fields[field] is not None):
            arguments[p.name] = fields[field]
        elif required:
            raise InputError(f"{field} is no field of {type(part).__name__}; say with `renamed` which it is")
    return entry(*leading, **arguments)


def features_of(*tables: Translations) -> tuple[str, ...]:
    """For `Adapter.supports`: each class in the tables, and each optional field that its entry takes."""
    found = ["branches"] if any(issubclass(kind, spec.Join) for table in tables for kind in table) else []
    for table in tables:
        for kind, entry in table.items():
            name, taken = kind.__name__.lower(), _parameters(kind, entry)
            optional = (x.name for x in msgspec.structs.fields(kind) if x.name in taken and not x.required)
            found += [name, *(f"{name}.{field}{choice}" for field in optional for choice in ("", "=*"))]
    return tuple(found)


@contextmanager
def refusals(*patterns: str) -> Iterator[None]:
    """Turns an error into `Unsupported` if it matches one of these regular expressions. Also a decorator."""
    try:
        yield
    except Exception as error:
        if any(re.search(pattern, str(error)) for pattern in patterns):
            raise Unsupported(f"the framework refuses: {error}") from error
        raise


class Network:
    """A model made of a framework's layers. Call it with the input.

    The entry for a layer with a `name` is called once, and gives a callable module. The entry for any other
    layer is called in each pass, with the input first, and that for a join with the list of its branches'
    outputs. `Branches`, `Residual`, `Shared`, `Unused` and `Linear.tied_to` need none.

    Args:
        attributes: What modules call their tensors, where the spec differs: `{"running_mean": "_mean"}`.

    Attributes:
        modules: By the layer's name.
        tensors: The modules' parameters and buffers, by the spec's names.
    """

    def __init__(self, model: spec.Model, table: Translations, attributes: Mapping[str, str] = {}) -> None:
        self._model, self._table = model, table
        named: list[Any] = [x for x in dict.fromkeys(spec.all_layers(model)) if hasattr(x, "name")]
        if len({layer.name for layer in named}) < len(named):
            raise Unsupported("the adapter keeps layers by name, and two of these have the same")
        self.modules: dict[str, Any] = {layer.name: translate(layer, table) for layer in named}
        self.tensors: dict[str, Any] = {}
        for layer in named:
            for name in array_names(layer):
                try:
                    tensor = attrgetter(attributes.get(name, name))(self.modules[layer.name])
                except AttributeError as error:
                    if name == "num_batches_tracked":  # a trainer may leave it out
                        continue
                    raise InputError(f"{error}; say in `attributes` where it keeps {name}") from None
                self.tensors[f"{layer.name}.{name}"] = tensor
        for layer in named:
            if isinstance(layer, spec.Linear) and layer.tied_to:
                shared = self.tensors[f"{layer.tied_to}.weight"]
                setattr(self.modules[layer.name], attributes.get("weight", "weight"), shared)

    def __call__(self, x: Any) -> Any:
        return self._through(self._model, x)

    def _through(self, model: spec.Model, x: Any) -> Any:
        for layer in model:
            if isinstance(layer, spec.Residual):
                x = self._through(layer.body, x) + self._through(layer.shortcut, x)
            elif isinstance(layer, spec.Branches):
                x = translate(layer.join, self._table, [self._through(each, x) for each in layer.branches])
            elif isinstance(layer, spec.Shared):
                x = self._through(layer.body, x)
            elif hasattr(layer, "name"):
                x = self.modules[layer.name](x)
            elif not isinstance(layer, spec.Unused):
                x = translate(layer, self._table, x)
        return x


def groups(case: Case) -> dict[spec.Optimizer, list[str]]:
    """The names of the trainable parameters, by the optimizer's settings for them."""
    members: dict[spec.Optimizer, list[str]] = {}
    for name in case.trainable():
        members.setdefault(case.optimizer_for(name), []).append(name)
    return members


class StateByName(ABC):
    """Gives a trainer `set_state` and `get_state`, if it can `read` and `write` one value.

    In both, `name` is that of a parameter, a buffer or a counter. `slot` is empty, or one of the parameter's.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self._units = {
            (name, slot): Unit(self.unit(case.optimizer_for(name), slot))
            for name, slots in case.slots().items()
            for slot in slots
        }

    @abstractmethod
    def read(self, name: str, slot: str) -> Any:
        """An array or a number, which is then copied. A slot may be flat. None: it is not kept."""

    @abstractmethod
    def write(self, name: str, slot: str, value: Array) -> None:
        """The value is a copy, so the framework may keep its memory."""

    def unit(self, optimizer: spec.Optimizer, slot: str) -> float:
        """Override it if the framework keeps a constant multiple of a slot, and give that factor."""
        return 1.0

    def set_state(self, state: State) -> None:
        for name, value in (*state.params.items(), *state.buffers.items(), *state.counters.items()):
            self.write(name, "", np.array(value))
        for name, slots in state.slots.items():
            for slot, value in slots.items():
                self.write(name, slot, self._units[name, slot].to_framework(value))

    def get_state(self) -> State:
        def kept(names: Iterable[str]) -> Arrays:
            return {name: np.array(x) for name in names if (x := self.read(name, "")) is not None}

        model, slots = self.case.model, dict[str, Arrays]()
        for name, wanted in self.case.slots().items():
            slots[name] = {
                key: self._units[name, key].to_suite(_unflattened(np.asarray(x), slot.shape or ()))
                for key, slot in wanted.items()
                if (x := self.read(name, key)) is not None
            }
        counted = ["schedule_step"] * bool(self.case.schedule)
        counted += ["loss_scale", "growth_tracker"] * bool(self.case.scaler)
        counters = {name: float(x.item()) for name, x in kept(counted).items()}
        return State(kept(spec.param_shapes(model)), kept(spec.buffer_shapes(model)), slots, counters)


def _unflattened(x: Array, shape: spec.Shape) -> Array:
    """Any other wrong shape is left for the suite to name."""
    return x.reshape(shape) if x.shape == (math.prod(shape),) else x


def with_injections(batch: Batch) -> Iterator[tuple[MicroBatch, Injection | None]]:
    """Each micro-batch, with the injection that follows its backward pass, if there is one."""
    due = batch.injection
    for index, micro in enumerate(batch.micro_batches):
        yield micro, due if due and due.micro_batch == index and not due.after_unscaling else None


class Pass(NamedTuple):
    """What one micro-batch gave. The loss, and so the gradients, include its `share`."""

    loss: float
    output: Array
    input_grads: Arrays


def step_result(passes: Sequence[Pass], grads: Arrays, device: str, **others: Any) -> StepResult:
    """Adds up the passes' losses and joins their arrays. `others` are further fields of `StepResult`."""
    return StepResult(
        loss=sum(float(each.loss) for each in passes),
        output=np.concatenate([each.output for each in passes]),
        input_grads=joined([each.input_grads for each in passes]),
        grads=grads,
        device=device,
        **others,
    )
