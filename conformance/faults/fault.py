"""What a fault is, and how one is planted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import msgspec

from conformance.errors import InputError
from conformance.oracle.formula import Formula, Replacements, replacing
from conformance.spec.base import Spec

Change = Callable[[Any], Spec]  # gives the spec to use instead of one part of a case
S = TypeVar("S", bound=Spec)


@dataclass(frozen=True)
class Fault:
    """A change to parts of a case, or replacements for formulas."""

    summary: str = ""
    formulas: Replacements = field(default_factory=dict)
    change: Change | None = None
    when: str = ""  # a feature without which the formulas do what they always did
    ranks: int = 1  # how many data-parallel ranks it takes to show
    rounding_only: bool = False  # the same formula in exact arithmetic
    name: str = ""  # its key in the catalogue; one that a diagnosis makes up has none

    def changed(self, case: S) -> S:
        try:
            return cast(S, rewrite(case, self.change)) if self.change else case
        except InputError:  # the change makes no sense in this case
            return case

    def displaces(self, earlier: "Fault") -> bool:
        return any(self.formulas.get(formula, new) is not new for formula, new in earlier.formulas.items())

    def touches(self, case: Spec, present: frozenset[str], used: set[Formula[..., Any]]) -> bool:
        """Given the case's features and the formulas that it calls."""
        if self.when and present.isdisjoint(self.when.split("|")):
            return False
        return not used.isdisjoint(self.formulas) or self.changed(case) != case


@contextmanager
def planted(faults: Sequence[Fault], case: S) -> Iterator[S]:
    """Inside, the oracle has these faults, on the case that is yielded. Of two for one formula, the later."""
    with ExitStack() as in_force:
        for fault in faults:
            case = fault.changed(case)
            in_force.enter_context(replacing(fault.formulas, fault.name))
        yield case


def rewrite(spec: Spec, change: Change) -> Spec:
    """Applies a change to every part, innermost first."""

    def visit(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        return rewrite(value, change) if isinstance(value, Spec) else value

    fields = msgspec.structs.asdict(spec)
    visited = {name: visit(value) for name, value in fields.items()}
    return change(spec if visited == fields else type(spec)(**visited))


def setting(
    kinds: type | tuple[type, ...], only: Callable[[Any], object] = lambda _: True, **values: Any
) -> Change:
    """Sets arguments, to values or functions of the part, in parts of these kinds where `only` holds."""

    def change(part: Spec) -> Spec:
        if not (issubclass(type(part), kinds) and only(part)):
            return part
        new = {name: value(part) if callable(value) else value for name, value in values.items()}
        return type(part)(**msgspec.structs.asdict(part) | new)

    return change
