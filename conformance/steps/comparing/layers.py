"""Finds the first layer whose output diverges, and runs it again under each fault to see which fits."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from conformance import spec
from conformance.diagnosis.search import argument_knobs, diagnose, fitted, named
from conformance.faults import FAULTS
from conformance.faults import layers as catalogue
from conformance.faults.fault import Fault, planted, setting
from conformance.frameworks.watcher import Activation
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.formula import replacing
from conformance.oracle.model import forward
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import constant
from conformance.results.finding import LIMIT, WORST, Finding, stated
from conformance.steps.by_layer import Anatomy, layer_of, score_of
from conformance.steps.comparing.paired_step import PairedStep
from conformance.steps.comparing.pairing import Pairing, owner
from conformance.steps.draft import Draft, restated
from conformance.steps.recording.stored import RecordedStep, Recording
from conformance.tensors.profiles import distance, profile, size_of
from conformance.tensors.tensor import Array

_SAME_PADDING = Fault(
    "same-padding: the convolution pads as SAME does (Flax's default), which at a stride is not symmetric",
    change=setting(spec.Conv, padding="same"),
)
_RECORD_THEM = "record activations on both sides to find the first layer that diverges"


class _Layer(NamedTuple):
    activation: Activation
    expected: Array
    observed: Array
    apart: float


def anatomy_of(reference: Recording, candidate: Recording, pairing: Pairing) -> Anatomy:
    """The candidate's tensors in the reference's layers, in the order of a side that saw them run."""
    given = [each.name for each in reference.steps[0].notes.activations]
    ran = list(reference.ran)
    if not ran:
        theirs, partner = {name: at for at, name in enumerate(candidate.ran)}, _partner(pairing)
        names = dict.fromkeys([*given, *map(owner, pairing.sources)])
        places = {name: theirs[found] for name in names if (found := partner(name, theirs))}
        ran = sorted(places, key=places.__getitem__)
    # Outputs under names of the user's own can be put in no other order than theirs.
    shared = {each.name for each in candidate.steps[0].notes.activations}.intersection(given)
    is_observed = bool(ran) and shared <= set(ran)
    ran = ran if is_observed else given
    # A tied weight counts where it is first used, as every fault after that reaches its gradient.
    places = {name: at for at, name in enumerate(ran)}
    layers = {name: layer_of(name) for name in (*reference.manifest.params, *reference.manifest.buffers)}
    for second, first in reference.manifest.ties.items():
        if first in layers and places.get(layer_of(second), math.inf) < places.get(layers[first], -1):
            layers[first] = layer_of(second)
    owners: dict[str, list[str]] = defaultdict(list)
    targets: dict[str, list[str]] = defaultdict(list)
    for target, sources in pairing.origins.items():
        for source in sources:
            targets[source].append(target)
    for source, layer in layers.items():
        for target in targets[source]:
            owners[target].append(layer)
    return Anatomy(dict(owners), ran, is_observed)


def locate(paired: PairedStep, rows: list[Finding], order: Sequence[str], draft: Draft) -> list[Finding]:
    """Activations may be paired wrongly, so alone they make a finding only where a fault reproduces them."""
    views = filter(None, (paired.truth, paired.narrow))
    step = next((view.step for view in views if view.step.under("activation")), paired.truth.step)
    places = {name: at for at, name in enumerate(order)}
    layers = sorted(_layers(paired, step), key=lambda each: places.get(each.activation.name, len(places)))
    is_loss_right = rows[0].ok
    sigmas = paired.bound.spread.sigmas.get("activation", {}) if paired.bound and paired.bound.origins else {}
    # Without a spread, rounding that has added up gives way to any layer that is plainly off.
    plain = math.sqrt(paired.unit)
    usual = plain if any(each.apart > plain for each in layers) else paired.forward_limits.agrees
    limits = {name: LIMIT * (sigma + paired.unit) for name, sigma in sigmas.items()}
    first = next((at for at, x in enumerate(layers) if x.apart > limits.get(x.activation.name, usual)), None)
    points = [_point(each, limits.get(each.activation.name, usual)) for each in layers]
    draft.points += [(name, point if point.ok else restated(point, "doubtful")) for name, point in points]
    if is_loss_right and not paired.bound:
        return []
    if first is None:
        if not is_loss_right:
            has_both = step.under("activation") and paired.observed.step.under("activation")
            unpaired = "no activations could be paired" if has_both else _RECORD_THEM
            draft.notes.append(
                f"every recorded layer agrees, up to {layers[-1].activation.name}" if layers else unpaired
            )
        return []
    # A fault may stay within the spread of its own layer, and show in the next.
    suspects = ((at, _fitting(step, layers[at])) for at in (first, first - 1) if at >= 0)
    at, causes = next((each for each in suspects if each[1]), (first, []))
    (name, kind), apart = (layers[at].activation.name, layers[at].activation.kind), layers[first].apart
    is_backed = causes or (apart < 1 / LIMIT and not all(each.ok for each in rows))
    if is_loss_right and not (name in limits and is_backed):
        return []
    draft.points += [(layer, point) for layer, point in points[first:] if not point.ok]
    if at < first:
        seen = f"within rounding here, but a fault reproduces it, and it shows in {points[first][0]}"
        draft.points.append((name, restated(points[at][1], "differs", seen)))
    draft.layer = name + f" ({kind})" * bool(kind)
    draft.layer += f"; the last that agrees is {layers[at - 1].activation.name}" if at else ""
    draft.causes += [("forward", cause) for cause in causes]
    message = f"off by {apart:.2g} of its size, which is more than rounding explains"
    shown = f"output of {layers[first].activation.name}"
    return [stated("forward", shown, "differs", message, 1)] if is_loss_right else []


def _point(layer: _Layer, agrees: float) -> tuple[str, Finding]:
    name, apart = layer.activation.name, layer.apart if layer.apart < WORST else WORST
    message = "" if apart <= agrees else f"off by {apart:.2g} of its size, where {agrees:.1g} agrees"
    found = stated("forward", f"output of {name}", "differs" if message else "agrees", message, 1)
    return name, replace(found, score=score_of(apart, agrees), gap=float(f"{apart:.3g}"))


def _fitting(step: RecordedStep, found: _Layer) -> list[str]:
    name, layer = found.activation.name, found.activation.layer
    if layer and name in step.under("input"):
        with suppress(ValueError, KeyError, IndexError):  # the module is not quite the oracle's layer
            return _causes(step, name, layer, found.expected, found.observed)
    return []


def _layers(paired: PairedStep, step: RecordedStep) -> Iterator[_Layer]:
    ours, theirs = step.under("activation"), paired.observed.step.under("activation")
    partner = _partner(paired.pairing)
    for activation in step.notes.activations:
        name = partner(activation.name, theirs)
        if name is not None and activation.name in ours:
            expected, observed = ours[activation.name].load(), theirs[name].load()
            if size_of(expected) == size_of(observed):
                yield _Layer(activation, expected, observed, distance(expected, observed))


def _partner(pairing: Pairing) -> Callable[[str, Container[str]], str | None]:
    """Finds a module of the reference among these of the candidate."""
    modules = {owner(source): owner(target) for source, target in pairing.sources.items()}
    parents: dict[str, dict[str, None]] = defaultdict(dict)  # of its children's partners, in order
    for source, target in modules.items():
        parents[owner(source)][owner(target)] = None
    return lambda name, among: next((x for x in _partners(name, modules, parents) if x in among), None)


def _partners(name: str, modules: dict[str, str], parents: dict[str, dict[str, None]]) -> Iterator[str]:
    """The module with its parameters; or one of the same name, outright or beside its siblings' partners."""
    if name in modules:
        yield modules[name]
    yield name
    parent, _, leaf = name.rpartition(".")
    yield from (f"{theirs}.{leaf}" for theirs in parents.get(parent, ()))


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
