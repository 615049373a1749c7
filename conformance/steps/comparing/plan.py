"""The updates that a recording should have made: the reference's settings, under that recording's names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformance.frameworks.param_groups import ParamGroup
from conformance.oracle.expect.noise import PER_TERM
from conformance.results.finding import LIMIT
from conformance.spec import ClipNorm, ClipValue
from conformance.spec.precision import SINGLE, UNIT_ROUNDOFF
from conformance.steps.comparing.pairing import Pairing
from conformance.steps.recording.stored import RecordedStep, Recording
from conformance.tensors.tensor import Tensors
from conformance.tensors.values import equal, is_finite, norm

# The rounding allowed to a norm grows with its terms, and at tens of millions would excuse a clip
# that is wrong by half. So it stops at this share of the clip's factor.
_MOST_CLIP_ERROR = 2.0**-6


@dataclass(frozen=True)
class StepPlan:
    groups: dict[str, ParamGroup]  # of each parameter that is due an update
    clip: ClipNorm | ClipValue | None
    norms: dict[str, float]  # of the gradients, where the clip or `handed` needs them
    terms: int  # in the longest sum of squares
    unit: float  # the gradients' roundoff
    handed: float | None  # what the gradients were seen to be multiplied by on their way to the optimizer

    @property
    def due_factor(self) -> float:
        length = math.hypot(*self.norms.values()) + 1e-6
        return min(self.clip.limit / length, 1.0) if isinstance(self.clip, ClipNorm) else 1.0

    @property
    def handed_rightly(self) -> bool:
        """A float32 norm of millions of terms may be far from exact, and is not wrong for that."""
        if self.handed is None:
            return True
        of_sum = min(self.unit, SINGLE) * self.terms * PER_TERM
        most = max(_MOST_CLIP_ERROR, LIMIT * self.unit)  # one rounding in bf16 is more
        return math.isclose(self.handed, self.due_factor, rel_tol=min(LIMIT * (self.unit + of_sum), most))


@dataclass(frozen=True)
class Plan:
    recording: Recording
    steps: tuple[StepPlan, ...]
    slots: dict[str, Tensors]  # at the start, by parameter
    names: tuple[str, ...]  # the parameters to replay


def plan_updates(reference: Recording, recording: Recording, pairing: Pairing | None) -> Plan:
    """For the steps that both have and whose settings are known. With no pairing, the reference's own."""
    origins = pairing.origins if pairing else {name: (name,) for name in reference.manifest.params}
    origins = {name: origins[name] for name in recording.manifest.params if name in origins}
    steps, mixed = [], set()
    for ours, theirs in zip(reference.steps, recording.steps, strict=False):
        if ours.notes.settings is None:
            break
        due, settings = ours.under("grad"), ours.notes.settings.by_param()
        if was_skipped(ours):
            settings = {}
        found = {
            name: [settings.get(x) if x in due else None for x in origin] for name, origin in origins.items()
        }
        mixed |= {name for name, each in found.items() if len({x and x.optimizer for x in each}) > 1}
        groups = {name: each[0] for name, each in found.items() if each[0]}
        frozen = {name for name, origin in origins.items() if due.keys().isdisjoint(origin)}
        steps.append(_step(theirs, groups, ours.notes.settings.clip, frozen))
    names = tuple(name for name in origins if name not in mixed)
    return Plan(recording, tuple(steps), _slots(reference, pairing, origins), names)


def clipping(recording: Recording) -> list[StepPlan]:
    """Each step's clip alone, which needs no known optimizer. Nothing if none is stated."""
    steps = recording.steps
    return [_step(step, {}, step.clip, set()) for step in steps] if any(step.clip for step in steps) else []


def clip_binds(step: RecordedStep) -> bool:
    if isinstance(clip := step.clip, ClipValue):
        chunks = (chunk for grad in step.under("grad").values() for chunk in grad.chunks())
        return any(float(np.abs(chunk).max()) > clip.limit for chunk in chunks)
    return _step(step, {}, clip, set()).due_factor < 1


def was_skipped(step: RecordedStep) -> bool:
    """By a loss scaler. A fused optimizer is called even then, and does nothing."""
    grads = step.under("grad")
    is_still = all(equal(step.before[name], step.after[name]) for name in grads)
    return is_still and not all(map(is_finite, grads.values()))


def _step(
    step: RecordedStep, groups: dict[str, ParamGroup], clip: ClipNorm | ClipValue | None, frozen: set[str]
) -> StepPlan:
    grads, handed_norm = step.under("grad"), step.scalar("handed_norm")
    norms = {name: norm(grad) for name, grad in grads.items()}
    length = math.hypot(*norms.values())
    is_seen = handed_norm is not None and 0 < length < math.inf and not isinstance(clip, ClipValue)
    return StepPlan(
        groups,
        clip,
        {name: each for name, each in norms.items() if name not in frozen},
        max(grad.size for grad in grads.values()),
        max(UNIT_ROUNDOFF.get(grad.dtype.name, 0.0) for grad in grads.values()),
        handed_norm / length if is_seen and handed_norm is not None else None,
    )


def slots_by_name(recording: Recording) -> Iterator[tuple[str, Tensors, Tensors]]:
    """Each starting slot, its value for each parameter, and those of them that have the parameter's shape."""
    by_slot: dict[str, Tensors] = {}
    for key, tensor in recording.slots.items():
        param, _, slot = key.rpartition("/")
        by_slot.setdefault(slot, {})[param] = tensor
    shapes = {name: x.shape for name, x in recording.start.items()}
    for slot, held in by_slot.items():
        yield slot, held, {name: x for name, x in held.items() if x.shape == shapes.get(name)}


def _slots(
    reference: Recording, pairing: Pairing | None, origins: dict[str, tuple[str, ...]]
) -> dict[str, Tensors]:
    found: dict[str, Tensors] = {name: {} for name in origins}
    for slot, held, whole in slots_by_name(reference):
        moved = pairing.translate(whole) if pairing else whole
        for name, origin in origins.items():
            if start := moved.get(name) or held.get(origin[0]):
                found[name][slot] = start
    return found
