"""Reads a failure for the marks of a wrong adapter: in its tensors, arguments or conventions."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, permutations

import msgspec
import numpy as np

from conformance.diagnosis.case import Symptoms
from conformance.faults.fault import Fault, setting
from conformance.judge.elements import ByElement
from conformance.oracle.expect.structure import malformed, misplaced
from conformance.spec import Data, Start, State
from conformance.spec.base import changed_arguments, parts
from conformance.spec.record import owner_of

_LAYOUT = "convert to and from PyTorch's layout, where a weight is (outputs, inputs, ...)"


def adapter_mistakes(symptoms: Symptoms, device: str) -> list[str]:
    """The first kind of problem that shows; later ones are mostly its echoes."""
    for problems in (
        _names(symptoms),
        _layouts(symptoms),
        _placement(symptoms, device),
        _stored_otherwise(symptoms),
        _lost_state(symptoms),
        _ignored_arguments(symptoms),
        _clashing_conventions(symptoms),
    ):
        if found := list(dict.fromkeys(problems)):
            return found[:3]
    return []


def _names(symptoms: Symptoms) -> Iterator[str]:
    case, given, trace = symptoms.run.case, symptoms.run.inputs.state, symptoms.run.record[0]
    problems = [
        found for state in (trace.initial, trace.steps[0].state) for found in malformed(case, state, given)
    ]
    missing = [name for name, problem in problems if problem == "missing"]
    for name in (name for name, problem in problems if problem == "is not part of the case"):
        close = difflib.get_close_matches(name, missing, n=1)
        yield f"get_state returns {name}, which the case does not have" + "".join(
            f"; call it {c}" for c in close
        )
    yield from (f"get_state leaves out {name}" for name in missing)
    for name in sorted(trace.steps[0].result.grads.keys() - given.params.keys()):
        yield f"train_step returns a gradient for {name}, which is no parameter of the case"


def _layouts(symptoms: Symptoms) -> Iterator[str]:
    yield from (
        f"{c.at.tensor} is right but for the order of its axes; {_LAYOUT}"
        for c in symptoms.first
        if _permuted(c)
    )
    state = symptoms.run.inputs.state
    square = {name: x.T for name, x in state.params.items() if x.ndim == 2 and x.shape[0] == x.shape[1]}
    if square and _holds_from(symptoms, replace(state, params=state.params | square), "forward"):
        yield f"the model uses {', '.join(square)} transposed; {_LAYOUT}"


def _permuted(comparison: ByElement) -> bool:
    x = comparison.observed
    return x is not None and any(
        replace(comparison, observed=x.transpose(axes)).ok for axes in permutations(range(x.ndim))
    )


def _placement(symptoms: Symptoms, device: str) -> Iterator[str]:
    case, step = symptoms.run.case, symptoms.run.record[0].steps[0]
    for name, problem in misplaced(case, step.state, step.result, device):
        if name == "device":
            yield f"{problem}; use the device that build is given"
        else:
            yield f"{name} {problem}; follow case.precision, and return arrays in their own dtype"


def _stored_otherwise(symptoms: Symptoms) -> Iterator[str]:
    """Only slots are wrong, and in a way that an optimizer may have by design."""
    if not all(c.at.tensor.startswith("slot/") and np.isfinite(c.error).all() for c in symptoms.first):
        return
    for each in (c for c in symptoms.first if c.observed is not None and c.observed.size > 1):
        assert each.observed is not None
        slot, observed = each.at.tensor.rpartition("/")[2], each.observed.astype(np.float64)
        factor = float(np.vdot(observed, each.expected) / (np.vdot(each.expected, each.expected) or 1))
        if each.observed.dtype.itemsize < symptoms.run.inputs.state.params[owner_of(each.at.tensor)].itemsize:
            yield f"{slot} is kept in {each.observed.dtype}; if that is meant, declare Stored(dtype=...)"
        elif abs(factor - 1) > 0.01 and factor and replace(each, observed=observed / factor).ok:
            yield f"{slot} is {factor:.3g} times the spec's; if that is meant, declare how to decode it"


def _lost_state(symptoms: Symptoms) -> Iterator[str]:
    if lost := [c.at.tensor for c in symptoms.first if c.at.step == 0]:
        yield f"set_state does not stick: get_state then returns other values for {', '.join(lost[:3])}"
    state = symptoms.run.inputs.state
    if state.slots and _holds_from(symptoms, replace(state, slots={}), "update"):
        yield "set_state does not stick: the first step is that of an optimizer that never got its slots"


def _holds_from(symptoms: Symptoms, state: State, stage: str) -> bool:
    """Whether what is wrong with this stage of the first step would be right, had it started from `state`."""
    wrong = [c for c in symptoms.first if (c.at.step, c.at.stage) == (1, stage)]
    run = replace(symptoms.run, inputs=replace(symptoms.run.inputs, state=state))
    return bool(wrong) and all(c.ok for c in run.compared(symptoms.conventions, wrong))


def _ignored_arguments(symptoms: Symptoms) -> Iterator[str]:
    arguments = {
        (type(part), label.partition(".")[2])
        for part in parts(symptoms.run.case)
        for label in changed_arguments(part)
        if not isinstance(part, Data | Start)
    }
    for kind, name in sorted(arguments, key=str):
        default = next(field.default for field in msgspec.structs.fields(kind) if field.name == name)
        try:
            fits = symptoms.explained_by(Fault(change=setting(kind, **{name: default})))
        except (LookupError, ValueError):  # without it, the case has other tensors, shapes or labels
            continue
        if fits:
            yield f"{kind.__name__}.{name} has no effect: the run is right for {default!r}; is it passed on?"


def _clashing_conventions(symptoms: Symptoms) -> Iterator[str]:
    """No mistake while the run holds: a fork's convention may be meant to displace the framework's."""
    for earlier, later in combinations(symptoms.conventions, 2):
        if later.displaces(earlier):
            yield (
                f"the conventions {earlier.name} and {later.name} replace the same formula, "
                "so only the second was applied; to have both, declare a known bug instead"
            )
