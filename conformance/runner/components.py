"""What changes about a run when a component is swapped in: its cases, and what is declared."""

from dataclasses import replace
from typing import TypeVar

import msgspec

from conformance.adapter import Adapter
from conformance.errors import InputError
from conformance.runner.case_files import CaseSet
from conformance.spec import Case, Linear, Model, Unused, all_layers, features
from conformance.spec.base import kind
from conformance.spec.declarations import Convention, Declarations, KnownBug

D = TypeVar("D", Convention, KnownBug)

_WIDTH = 1024  # with which both weights are large enough to be quantised, and the biases are not


def cases_for(adapter: Adapter, among: CaseSet) -> CaseSet:
    """Those that use the component. An optimizer also gets each small shared case with a wide layer."""
    if not adapter.component:
        return among
    cases = {name: case for name, case in among.cases.items() if _uses(case, adapter.component)}
    if not cases:
        raise InputError(f"no case uses {adapter.component}, which is what {adapter.name} replaces")
    of_optimizer = [case for case in cases.values() if kind(case.optimizer) == adapter.component]
    wide = {twin.name: twin for twin in map(_widened, of_optimizer) if twin and not among.file}
    return replace(among, cases=cases | wide, derived=frozenset(wide))


def _uses(case: Case, feature: str) -> bool:
    layers = all_layers(case.model)
    idle = all_layers(tuple(layer for layer in layers if isinstance(layer, Unused)))
    if of_this_kind := [layer for layer in layers if kind(layer) == feature]:
        return len(of_this_kind) > sum(kind(layer) == feature for layer in idle)
    return feature in features(case)


def _widened(case: Case) -> Case | None:
    match case.model:
        case (Linear(name="fc1") as first, activation, Linear(name="fc2") as second, *rest):
            change = msgspec.structs.replace
            model: Model = (change(first, outputs=_WIDTH), activation, change(second, inputs=_WIDTH), *rest)
            is_plain = not activation.param_shapes()
            return change(case, name=f"wide/{case.name}", model=model) if is_plain else None
    return None


def without(declared: Declarations, component: str) -> Declarations:
    """What is declared of the framework's own implementation excuses nothing in another."""

    if not component:
        return declared

    def elsewhere(each: D) -> D | None:
        options = [[x for x in condition.split("|") if not is_about(x)] for condition in each.when]
        return msgspec.structs.replace(each, when=tuple(map("|".join, options))) if all(options) else None

    def is_about(option: str) -> bool:
        return option.strip().partition(".")[0] == component != "case"

    return Declarations(
        tuple(filter(None, map(elsewhere, declared.convention))),
        tuple(filter(None, map(elsewhere, declared.bug))),
    )
