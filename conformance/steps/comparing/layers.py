"""Finds the first layer whose output diverges, and runs it again under each fault to see which fits."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from conformance import spec
from conformance.diagnosis.search import argument_knobs, diagnose, fitted, named
from conformance.faults import FAULTS
from conformance.faults import layers as catalogue
from conformance.faults.fault import Fault, planted, setting
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.formula import replacing
from conformance.oracle.model import forward
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import constant
from conformance.results.finding import LIMIT
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.comparing.pairing import owner
from conformance.steps.draft import Draft
from conformance.steps.recording.stored import RecordedStep
from conformance.tensors.profiles import distance, profile, size_of
from conformance.tensors.tensor import Array

_SAME_PADDING = Fault(
    "same-padding: the convolution pads as SAME does (Flax's default), which at a stride is not symmetric",
    change=setting(spec.Conv, padding="same"),
)


def locate(paired: PairedStep, draft: Draft) -> None:
    """Activations only locate a difference. They never make one, as their names may be paired wrongly."""
    step = paired.truth.step
    ours, theirs = step.under("activation"), paired.observed.step.under("activation")
    if not (ours and theirs):
        draft.notes.append("record activations on both sides to find the first layer that diverges")
        return
    modules = {owner(source): owner(target) for source, target in paired.pairing.sources.items()}
    last = None
    for activation in step.notes.activations:
        name = next(filter(theirs.__contains__, _partners(activation.name, modules)), None)
        if name is None or activation.name not in ours:
            continue
        expected, observed = ours[activation.name].load(), theirs[name].load()
        if size_of(expected) != size_of(observed):
            continue
        if distance(expected, observed) > paired.forward_limits.agrees:
            kind = f" ({activation.kind})" if activation.kind else ""
            draft.layer = f"{activation.name}{kind}" + (f"; the last that agrees is {last}" if last else "")
            if activation.layer and activation.name in step.under("input"):
                with suppress(ValueError, KeyError, IndexError):  # the module is not quite the oracle's layer
                    causes = _causes(step, activation.name, activation.layer, expected, observed)
                    draft.causes += [("forward", cause) for cause in causes]
            return
        last = activation.name
    draft.notes.append(
        f"every recorded layer agrees, up to {last}" if last else "no activations could be paired"
    )


def _partners(name: str, modules: dict[str, str]) -> Iterator[str]:
    """The module with its parameters; or one of the same name, outright or beside its siblings' partners."""
    if name in modules:
        yield modules[name]
    yield name
    parent, _, leaf = name.rpartition(".")
    yield from (f"{owner(theirs)}.{leaf}" for ours, theirs in modules.items() if owner(ours) == parent)


def _causes(step: RecordedStep, name: str, layer: spec.Layer, expected: Array, observed: Array) -> list[str]:
    arithmetic = Arithmetic()
    x = constant(step.under("input")[name].load(), arithmetic)
    held = {key: constant(w.load(), arithmetic) for key, w in step.before.items() if owner(key) == name}

    def under(fault: Fault) -> Array:
        with planted([fault], layer) as changed:
            return profile(forward((changed,), x, Scope(held, dict(held), {}, {})).numpy())

    with replacing({}) as used:
        right = profile(forward((layer,), x, Scope(held, dict(held), {}, {})).numpy())
    apart = distance(expected, observed)

    if distance(right, expected) * LIMIT >= apart:
        return []
    faults = [
        FAULTS[key] for key in catalogue.FAULTS if FAULTS[key].touches(layer, spec.features(layer), used)
    ]
    left = {fault.name: distance(under(fault), observed) for fault in faults}
    # A fault that merely comes close gives way to one that fits as well as the oracle fits the reference.
    enough = min(apart / LIMIT, LIMIT * max(min(left.values(), default=0.0), distance(right, expected)))

    def explains(fault: Fault) -> bool:
        if fault.name in left:
            return left[fault.name] <= enough
        return distance(under(fault), observed) * LIMIT < apart

    sigma = np.linalg.norm(observed - right) / math.sqrt(right.size) / LIMIT**3
    rounds = (
        [(named(fault.name), fault) for fault in faults],
        [(x.summary, x) for x in [_SAME_PADDING] if x.changed(layer) != layer],
        fitted(argument_knobs([layer]), lambda fault: (observed - under(fault)) / sigma),
    )
    return [f"{cause} (in {name})" for cause in diagnose(rounds, explains)]
