"""The loop around the optimizer: groups, schedules, clipping, loss scaling, averaging and resuming."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from conformance.spec.base import Count, Fraction, NonNegative, Positive, Size, Spec
from conformance.spec.optimizers import Optimizer

__all__ = [
    "EMA", "ClipNorm", "ClipValue", "Cosine", "Group", "Injection", "Layout", "LossScaler", "Phases",
    "Resume", "Schedule", "StepDecay", "Warmup",
]  # fmt: skip

Layout = Literal["contiguous", "channels-last", "transposed", "strided"]
"""How parameters lie in memory. "strided" keeps every other element of a larger buffer."""


class Group(Spec, frozen=True):
    """Other settings, or another kind of optimizer, for the parameters that match a glob.

    All groups share the case's schedule, clip and scaler.
    """

    match: str
    optimizer: Optimizer


class Warmup(Spec, frozen=True):
    """The rate rises in a line from `start` times its value, and reaches it after `steps`."""

    steps: Size
    start: Fraction
    traits: ClassVar = ("from_zero",)

    @property
    def from_zero(self) -> bool:
        return not self.start


class StepDecay(Spec, frozen=True):
    """The rate is multiplied by `gamma` once each milestone's number of steps is done."""

    milestones: tuple[Size, ...]
    gamma: Fraction = 0.1


class Cosine(Spec, frozen=True):
    """The rate falls along half a cosine, and reaches `final_lr` after `steps`. Then it rises again."""

    steps: Size
    final_lr: NonNegative = 0.0


class Phases(Spec, frozen=True):
    """Schedules in turn. The next takes over once a milestone's number of steps is done.

    Each counts its own steps from 0, and starts from the optimizer's rate.
    """

    schedules: Annotated[tuple[Warmup | StepDecay | Cosine, ...], Meta(min_length=2)]
    milestones: tuple[Size, ...]

    def _problems(self) -> Iterator[str]:
        if len(self.milestones) != len(self.schedules) - 1:
            yield f"{len(self.schedules)} schedules need one milestone fewer, not {len(self.milestones)}"
        if list(self.milestones) != sorted(set(self.milestones)):
            yield f"the milestones {self.milestones} do not rise"


Schedule = Warmup | StepDecay | Cosine | Phases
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


class EMA(Spec, frozen=True):
    """An average of each parameter, frozen or not, which moves `1 - decay` of the way to it after each step.

    Its first update copies the weights. A skipped step does not move it, and buffers are not averaged.
    """

    decay: Fraction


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
