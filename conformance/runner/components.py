"""What changes about a run when a component is swapped in: its cases, and what is declared."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from msgspec.structs import replace as changed

from conformance.adapter import Adapter
from conformance.errors import InputError
from conformance.runner.case_files import CaseSet
from conformance.spec import Case, Data, Linear, Model, Residual, Resume, Unused, all_layers, features
from conformance.spec.base import kind
from conformance.spec.declarations import Convention, Declarations, KnownBug

D = TypeVar("D", Convention, KnownBug)

_WIDTH = 1024  # with which both weights are large enough to be quantised, and the biases are not


def cases_for(adapter: Adapter, among: CaseSet) -> CaseSet:
    """Those that use the component, and for the shared ones some variants."""
    if not adapter.component:
        return among
    cases = {name: case for name, case in among.cases.items() if uses(case, adapter.component)}
    if not cases:
        raise InputError(f"no case uses {adapter.component}, which is what {adapter.name} replaces")
    variants = {} if among.file else {x.name: x for x in _variants(list(cases.values()), adapter.component)}
    return replace(among, cases=cases | variants, derived=frozenset(variants))


def _variants(cases: list[Case], feature: str) -> Iterator[Case]:
    """The shared cases try a framework's layer in one setting, and trust its other layers for the rest."""
    first = cases[0]
    if kind(first.optimizer) == feature:
        yield from filter(None, map(_widened, cases))
        in_16_bits = (case for case in cases if case.precision == "bf16" and case.steps > 1)
        yield from (changed(case, name=f"resumed/{case.name}", resume=Resume()) for case in in_16_bits)
    elif feature != "case":
        block = _in_a_block(first, feature)
        yield from block
        yield from (changed(case, name=f"in-bf16/{case.name}", precision="bf16") for case in (first, *block))


def _in_a_block(case: Case, feature: str) -> list[Case]:
    """On sequences, and beside a shortcut that shares its gradient. For layers that keep any shape."""
    layers = tuple(layer for layer in all_layers(case.model) if kind(layer) == feature)[:1]
    try:
        model = (Linear("into", 7, 19), Residual(layers), Linear("out", 19, 5))
        return [changed(case, name=f"block/{feature}", model=model, data=Data((4, 3, 7)))] if layers else []
    except InputError:
        return []


def uses(case: Case, feature: str) -> bool:
    layers = all_layers(case.model)
    idle = all_layers(tuple(layer for layer in layers if isinstance(layer, Unused)))
    if of_this_kind := [layer for layer in layers if kind(layer) == feature]:
        return len(of_this_kind) > sum(kind(layer) == feature for layer in idle)
    return feature in features(case)


def _widened(case: Case) -> Case | None:
    match case.model:
        case (Linear(name="fc1") as first, activation, Linear(name="fc2") as second, *rest):
            model: Model = (changed(first, outputs=_WIDTH), activation, changed(second, inputs=_WIDTH), *rest)
            is_plain = not activation.param_shapes()
            return changed(case, name=f"wide/{case.name}", model=model) if is_plain else None
    return None


def without(declared: Declarations, component: str) -> Declarations:
    """What is declared of the framework's own implementation excuses nothing in another."""

    if not component:
        return declared

    def elsewhere(each: D) -> D | None:
        options = [[x for x in condition.split("|") if not is_about(x)] for condition in each.when]
        return changed(each, when=tuple(map("|".join, options))) if all(options) else None

    def is_about(option: str) -> bool:
        return option.strip().partition(".")[0] == component != "case"

    return changed(
        declared,
        convention=tuple(filter(None, map(elsewhere, declared.convention))),
        bug=tuple(filter(None, map(elsewhere, declared.bug))),
    )
