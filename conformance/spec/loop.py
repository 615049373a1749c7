"""The loop around the optimizer: groups, schedules, clipping, loss scaling and resuming."""

from typing import Annotated, Literal

from msgspec import Meta

from conformance.spec.base import Count, Fraction, NonNegative, Positive, Size, Spec
from conformance.spec.optimizers import Optimizer

__all__ = [
    "ClipNorm", "ClipValue", "Cosine", "Group", "Injection", "Layout", "LossScaler", "Resume", "Schedule",
    "StepDecay", "Warmup",
]  # fmt: skip

Layout = Literal["contiguous", "channels-last", "transposed", "strided"]
"""How parameters lie in memory. "strided" keeps every other element of a larger buffer."""


class Group(Spec, frozen=True):
    """Other settings of the case's optimizer, for the parameters that match a glob."""

    match: str
    optimizer: Optimizer


class Warmup(Spec, frozen=True):
    """The rate rises in a line from `start` times its value, and reaches it after `steps`."""

    steps: Size
    start: Annotated[float, Meta(gt=0, le=1)]


class StepDecay(Spec, frozen=True):
    """The rate is multiplied by `gamma` once each milestone's number of steps is done."""

    milestones: tuple[Size, ...]
    gamma: Fraction = 0.1


class Cosine(Spec, frozen=True):
    """The rate falls along half a cosine, and reaches `final_lr` after `steps`. Then it rises again."""

    steps: Size
    final_lr: NonNegative = 0.0


Schedule = Warmup | StepDecay | Cosine
"""Any schedule of the learning rate. A skipped step does not move it."""


class ClipNorm(Spec, frozen=True):
    """Scales all gradients by `limit / (their joint L2 norm + 1e-6)`, if that is below 1."""

    limit: Positive


class ClipValue(Spec, frozen=True):
    """Clamps each element of each gradient to ±`limit`."""

    limit: Positive


class LossScaler(Spec, frozen=True):
    """Skips a step with non-finite gradients and backs off; grows after `growth_interval` clean steps."""

    scale: Positive = 1024.0
    growth_factor: Annotated[float, Meta(gt=1, le=1e38)] = 2.0
    backoff_factor: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    growth_interval: Size = 2000


class Injection(Spec, frozen=True):
    """Makes the first element of one gradient non-finite."""

    step: Size  # counted from 1
    param: str
    value: Literal["inf", "nan"] = "inf"
    micro_batch: Count = 0
    after_unscaling: bool = False  # too late for the scaler's check, so it reaches the weights


class Resume(Spec, frozen=True):
    """Saves through the framework's checkpoint API, and goes on in a newly built trainer."""

    after_step: Size = 1
    layout: Layout = "contiguous"
