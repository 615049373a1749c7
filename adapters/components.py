"""A user's own optimizer, layer, loss or compiler, in place of a framework's: what all adapters share."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any, Literal, get_args

import msgspec

from conformance import spec
from conformance.adapter import Adapter, BadComponent, InputError, Trainer, Unsupported
from conformance.errors import unknown
from conformance.spec import Case, Storage
from conformance.spec.base import Spec, changed_arguments

from .optimizers import TUPLES

Kind = type | Literal["compile"]
Role = Literal["optimizer", "loss", "attention", "layer", "compile"]

OWN_COMPILER = "own_compiler"  # the mode of a swapped-in compiler

# What PyTorch, Optax and Flax call a setting, or several together. A component may use either name.
_ALIASES = {
    **TUPLES,
    "betas": (*TUPLES["betas"], "beta3"),
    "learning_rate": ("lr",),
    "b1": ("beta1",),
    "b2": ("beta2",),
    "epsilon": ("eps",),
    "weight": ("class_weights",),
    "is_causal": ("causal",),
    "attn_mask": ("padded",),
    "mask": ("padded",),
}
_ADVICE = ". Put a lambda in between. For a layer that is a function, name its input x"
_NOT_ONE_KERNEL = (
    spec.Residual,
    spec.Branches,
    spec.Shared,
    spec.Unused,
    spec.EmbeddingBags,
    spec.Experts,
    spec.Dropout,
    spec.Fp8Linear,
)
# Kernels take these in forms of their own.
_NOT_OUTPUT_AND_TARGET = (spec.CTC, spec.MultiMargin, spec.Triplet)
_TENSORS = ("weight", "bias", "weight_ih", "weight_hh", "running_mean", "running_var")
_WHOLE_BLOCKS = 4096, 256  # quantisers leave alone what is smaller than the one, or no multiple of the other


@dataclass(frozen=True)
class Stored:
    """How an optimizer keeps one slot. `decode` and `encode` may also name its settings, and `step`.

    Attributes:
        key: Its name in the optimizer's state, if that is not the usual one.
        decode: From what is stored to the slot as the spec defines it.
        encode: The reverse.
        dtype: The format that it is rounded to, if that is narrower than the weights'.
        bits: For a slot that is kept as integer codes with a scale, how many bits a code has.
    """

    key: str = ""
    decode: Callable[..., Any] | None = None
    encode: Callable[..., Any] | None = None
    dtype: str | None = None
    bits: int | None = None

    def __post_init__(self) -> None:
        if bool(self.decode) != bool(self.encode) and not self.narrowed.is_quantised:
            raise InputError("Stored: a slot that is converted needs both decode and encode")
        _ = self.narrowed

    @property
    def narrowed(self) -> Storage:
        return Storage(self.dtype, self.bits)

    def storage(self, *, is_narrow: bool) -> Storage | None:
        """For one parameter, given whether its slot really is kept in the declared format."""
        return self.narrowed if is_narrow else Storage() if self.encode else None


@dataclass(frozen=True, eq=False)
class Component:
    kind: Kind
    make: Callable[..., Any]
    name: str
    state: Mapping[str, Stored] = field(default_factory=dict)
    kernel: str = ""

    @property
    def role(self) -> Role:
        return _role(self.kind)

    @property
    def is_function(self) -> bool:
        """A layer that is called on its input, and does not make a module."""
        return next(iter(_parameters(self.make)), "") in ("x", "input")

    def stored(self, name: str) -> Stored:
        return self.state.get(name, Stored())

    def bound(self, part: Spec, leading: int, given: Collection[str] = (), **offers: Any) -> partial[Any]:
        """With those of the part's settings that it names. `offers` add to them, or stand in for some.

        It still takes `leading` arguments by position. The adapter itself sees to the settings in `given`.
        """
        settings = settings_of(part, **offers)
        arguments = _named(self.make, leading, settings, self.name)
        taken = {*given, *arguments, *(each for name in arguments for each in _ALIASES.get(name, ()))}
        for label in changed_arguments(part):
            if (setting := label.partition(".")[2]) not in taken:
                raise Unsupported(f"{self.name} takes no {setting}")
        return partial(self.make, **arguments)

    def as_layer(self, layer: Any, tensors: Mapping[str, Any], **offers: Any) -> partial[Any]:
        """A function of the layer's input."""
        absent = dict.fromkeys({"bias"} - tensors.keys())
        function = self.bound(layer, 1, ("tied_to", "bias"), **absent, **tensors, **offers)
        for name in tensors.keys() - function.keywords.keys():
            raise Unsupported(f"{self.name} takes no {name}")
        return function

    def converted(self, how: Callable[..., Any] | None, x: Any, optimizer: Spec, **offers: Any) -> Any:
        if how is None:
            return x
        return how(x, **_named(how, 1, settings_of(optimizer, **offers), "its decode or encode"))

    def missing_slot(self, slot: str, found: Collection[object], each: str = "") -> BadComponent:
        return BadComponent(
            f"{self.name} keeps no {self.stored(slot).key or slot}{each} in its state, which has "
            f"{', '.join(map(str, found)) or 'nothing'}. Name it, as in state={{{slot!r}: 'its name'}}"
        )

    def doubt_of_storage(self, case: Case, seen: Collection[Storage]) -> str:
        """Once a step has been taken: what keeps it from showing that the declared formats are right."""
        wanted = {name for slots in case.slots().values() for name in slots}
        declared = {each.narrowed for name, each in self.state.items() if name in wanted} - {Storage()}
        if not declared or declared & set(seen):
            return ""
        least, block = _WHOLE_BLOCKS
        sizes = map(math.prod, case.trainable().values())
        if any(each.is_quantised for each in declared) and not any(
            n >= least and n % block == 0 for n in sizes
        ):
            raise Unsupported(f"{self.name} quantises no tensor of these sizes; the wide/ cases are for that")
        return f"{self.name} keeps no slot in the format that is declared for it"


def settings_of(part: Spec, **offers: Any) -> dict[str, Any]:
    settings = msgspec.structs.asdict(part) | offers
    for alias, names in _ALIASES.items():
        if alias not in settings and names[0] in settings:
            values = tuple(settings[name] for name in names if name in settings)
            settings[alias] = values if len(values) > 1 else values[0]
    return settings


def _named(function: Callable[..., Any], leading: int, offers: dict[str, Any], who: str) -> dict[str, Any]:
    pinned = function.keywords if isinstance(function, partial) else {}  # the user's choice stands
    parameters = list(_parameters(function).values())[leading:]
    asked = [p for p in parameters if p.kind != p.VAR_POSITIONAL and p.name not in pinned]
    for each in asked:
        if each.name not in offers and each.kind == each.VAR_KEYWORD and len(asked) == 1:
            raise BadComponent(
                f"{who} has to name the settings that it takes, among {', '.join(offers)}{_ADVICE}"
            )
        if each.name not in offers and each.kind != each.VAR_KEYWORD and each.default is each.empty:
            raise BadComponent(f"{who} asks for {each.name}, which is none of {', '.join(offers)}{_ADVICE}")
    return {each.name: offers[each.name] for each in asked if each.name in offers}


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        raise BadComponent(f"{function!r} is no function or class with a signature; wrap it in one") from None


def _role(kind: Kind) -> Role:
    roles: dict[Role, tuple[object, ...]] = {
        "compile": ("compile",),
        "optimizer": get_args(spec.Optimizer),
        "loss": tuple(each for each in get_args(spec.Loss) if each not in _NOT_OUTPUT_AND_TARGET),
        "attention": (spec.Attention,),
        "layer": tuple(each for each in get_args(spec.Layer) if each not in _NOT_ONE_KERNEL),
    }
    for role, kinds in roles.items():
        if kind in kinds:
            return role
    raise InputError(
        f"swap: {kind!r} cannot be swapped. Name a class of conformance.spec, such as spec.AdamW, "
        'spec.RMSNorm or spec.CrossEntropy, or else "compile"'
    )


def swapped_in(
    adapter: Adapter,
    build: Callable[..., Trainer],
    modes: Mapping[Role, tuple[str, ...]],
    kind: Kind,
    make: Callable[..., Any],
    name: str,
    state: Mapping[str, Stored | str] | None,
    kernel: str,
) -> Adapter:
    role, label = _role(kind), kind.__name__ if isinstance(kind, type) else kind
    _parameters(make)
    inner = make.func if isinstance(make, partial) else make
    name = name or getattr(inner, "__name__", "").strip("_").replace("<lambda>", "") or f"own-{label}"
    if not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f"swap: the name {name!r} goes into a folder's, so use letters, digits and _ . -")
    stored = {key: Stored(each) if isinstance(each, str) else each for key, each in (state or {}).items()}
    for problem in _state_problems(kind, stored):
        raise InputError(f"swap: {problem}")
    own = {mode.name: mode for mode in adapter.modes}
    first, *others = (own.get(each) or replace(adapter.modes[0], name=each) for each in modes[role])
    package = metadata.packages_distributions().get(str(inner.__module__).partition(".")[0], [])[:1]
    return replace(
        adapter,
        name=f"{adapter.name}+{name}",
        build=partial(build, component=Component(kind, make, name, stored, kernel)),
        packages=(*adapter.packages, *package),
        modes=(first, *others),
        note=f"with {name} as its {'compiler' if role == 'compile' else label}",
        component="case" if role == "compile" else label.lower(),
    )


def _state_problems(kind: Kind, state: Mapping[str, Stored]) -> Iterator[str]:
    role = _role(kind)
    known = _slot_names(kind) if role == "optimizer" else _TENSORS if role == "layer" else ()
    for name, each in state.items():
        if not isinstance(each, Stored):
            yield f"state[{name!r}] has to be a name or a Stored"
        elif name not in known:
            yield str(unknown("tensor of the state", name, known)) if known else f"a {role} has no state"
        elif role == "layer" and each != Stored(each.key):
            yield "a layer's tensors can only be renamed; to convert one, make the layer a function of x"


def _slot_names(kind: Any) -> list[str]:
    """With every switch on, since some bring a slot."""
    switches = {"momentum": 0.5, "amsgrad": True, "centered": True}
    optimizer = kind(lr=1.0, **{name: x for name, x in switches.items() if name in kind.__struct_fields__})
    return list({"step": None} | optimizer.slots((2, 2)) | optimizer.slots((2,)))
