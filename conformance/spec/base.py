"""The base of every spec: frozen, serialisable, and refused when a value is out of range."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta, Struct

from conformance.errors import InputError

_FINITE = 1e38

Real = Annotated[float, Meta(ge=-_FINITE, le=_FINITE)]
Positive = Annotated[float, Meta(gt=0, le=_FINITE)]
NonNegative = Annotated[float, Meta(ge=0, le=_FINITE)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=1)]
Shape = tuple[int, ...]
"""The length of each axis of an array."""


class Spec(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag=str.lower):
    traits: ClassVar[tuple[str, ...]] = ()  # properties that count as features where they are true

    def __post_init__(self) -> None:
        # msgspec checks annotations only when it decodes, and most specs are built in Python.
        for field, value in self._given().items():
            annotation = _annotations(type(self))[field]
            inner = value if isinstance(value, tuple) else ()
            if any(isinstance(x, list) for x in (value, *inner)):  # specs have to be hashable
                raise InputError(f"{type(self).__name__}: {field} is a list; use a tuple")
            try:
                msgspec.convert(value, annotation)
            except msgspec.ValidationError as error:
                raise InputError(
                    f"{type(self).__name__}: {field}={value!r}: {_reworded(error, annotation)}"
                ) from None
        for problem in self._problems():
            raise InputError(f"{type(self).__name__}: {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        """`omit_defaults` goes by identity, so a pickled copy of a default would change every digest."""
        return partial(type(self), **self._given()), ()

    def _given(self) -> dict[str, Any]:
        """The fields that were not left at their defaults."""
        defaults, fields = _defaults(type(self)), msgspec.structs.asdict(self)
        return {name: x for name, x in fields.items() if name not in defaults or x is not defaults[name]}

    def _problems(self) -> Iterator[str]:
        """What is wrong with the fields taken together."""
        yield from ()


def _reworded(error: msgspec.ValidationError, annotation: Any) -> str:
    """msgspec speaks of JSON, where every spec is an `object` and every tuple an `array`."""
    if get_origin(annotation) is Literal:
        return f"choose from {', '.join(map(repr, get_args(annotation)))}"
    if "StructMeta" in str(error):
        return "it holds a class where an instance is due; add ()"
    text = re.sub(
        r"^Expected `object[^`]*`, got (`.*?`)", r"\1 is none of the specs that this takes", str(error)
    )
    return text.replace("Expected `array", "Expected `tuple")


@cache
def _annotations(spec: type[Spec]) -> dict[str, Any]:
    hints = get_type_hints(spec, include_extras=True)
    return {field: hints[field] for field in spec.__struct_fields__}


def kind(spec: Spec) -> str:
    return type(spec).__name__.lower()


def parts(spec: Spec) -> Iterator[Spec]:
    """The spec and every spec inside it, outermost first."""
    yield spec
    yield from _parts_among(msgspec.structs.astuple(spec))


def _parts_among(values: tuple[Any, ...]) -> Iterator[Spec]:
    for value in values:
        if isinstance(value, Spec):
            yield from parts(value)
        elif isinstance(value, tuple):
            yield from _parts_among(value)


@lru_cache(maxsize=64)  # each condition of each declaration asks
def features(spec: Spec) -> frozenset[str]:
    """Labels for what a spec uses: `sgd`, and `sgd.nesterov` if that argument is not at its default.

    An argument that is a word also gives a label with its value, such as `case.precision=bf16`.
    """
    labels = set()
    for part in parts(spec):
        labels |= {kind(part), *changed_arguments(part), *traits_of(part)}
        for field in _defaults(type(part)):
            if isinstance(value := getattr(part, field), str):
                labels.add(f"{kind(part)}.{field}={value}")
    return frozenset(labels)


def traits_of(part: Spec) -> set[str]:
    return {f"{kind(part)}.{name}" for name in part.traits if getattr(part, name)}


def changed_arguments(part: Spec) -> dict[str, Any]:
    """Those that are not at their defaults, by label."""
    return {
        f"{kind(part)}.{field}": getattr(part, field)
        for field, default in _defaults(type(part)).items()
        if getattr(part, field) != default
    }


@cache
def possible_features() -> set[str]:
    """Every label that `features` can give, without any `=value`."""

    def below(base: type[Spec]) -> Iterator[type[Spec]]:
        for spec in base.__subclasses__():
            yield from (spec, *below(spec))

    named = {
        spec.__name__.lower(): spec for spec in below(Spec) if not spec.__name__.startswith(("_", "Base"))
    }
    return {
        *named,
        *(f"{name}.{field}" for name, spec in named.items() for field in (*_defaults(spec), *spec.traits)),
    }


@cache
def _defaults(spec: type[Spec]) -> dict[str, Any]:
    return {field.name: field.default for field in msgspec.structs.fields(spec) if not field.required}
