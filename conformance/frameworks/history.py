"""What is seen of a few steps of real training."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from conformance.frameworks.param_groups import ParamGroup
from conformance.spec import ClipNorm, ClipValue
from conformance.tensors.tensor import Tensors

RATE, OVER_DEVICES = "the learning rate", "the mean over the devices"  # in a chain of transformations
Dropped = Literal["weights", "optimizer", "statistics", "made anew"]


class Event(NamedTuple):
    kind: Literal["backward", "clip", "update", "schedule"]
    step: int
    params: frozenset[str]  # that it reached or is about
    name: str = ""  # of an optimizer or a scheduler
    clip: ClipNorm | ClipValue | None = None
    passes: tuple[int, ...] = ()  # that an update's gradients come from, counted over all steps


class Update(NamedTuple):
    """An optimizer is about to step. The tensors are live, so they hold only until it goes on."""

    optimizer: str
    step: int
    weights: Tensors  # all that it holds and that are trainable
    slots: Tensors
    handed: Tensors  # the gradients, as it takes them
    raw: Tensors  # of any optimizer's parameters, as the backward passes left them
    scale: float  # of the loss, which is still in `raw`
    loss: float  # what was back-propagated
    groups: tuple[ParamGroup, ...] | None
    clips: list[Event]  # since the last backward pass
    frozen_length: float = 0.0  # of the gradients that are computed, and that no update uses


class Witness(Protocol):
    def before_update(self, update: Update) -> None: ...

    def after_update(self, weights: Tensors, *, is_wrapper: bool) -> None:
        """`is_wrapper`: of an optimizer that had another one take the step."""

    def between_steps(self, step: int, params: Tensors, buffers: Tensors) -> None:
        """Also before the first, with a step of 0."""


@dataclass
class History:
    events: list[Event] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)  # as returned
    is_scaled: bool = False
    kernels: set[str] = field(default_factory=set)  # "fused" or "foreach", where an optimizer asks for it
    is_remade: bool = False  # an optimizer's parameters were taken over by a new one
    has_strangers: bool = False  # parameters outside the run get gradients
    makes_params: bool = False  # and they are new ones in each step
    doubled: set[str] = field(default_factory=set)  # parameters whose memory one optimizer holds twice
    unseen: set[str] = field(default_factory=set)  # optimizers that train such parameters
    idle: list[str] = field(default_factory=list)  # the run's optimizers that never stepped
    schedulers: dict[str, bool] = field(default_factory=dict)  # whether each one's optimizer stepped
    epochs: dict[str, float] = field(default_factory=dict)  # each scheduler's count at the end
    apart: list[str] = field(default_factory=list)  # parameters that differ between ranks at the end
    # The rest is read from the graph of a functional step.
    is_gathering: bool = False  # its optimizer updates once in several steps
    chains: set[tuple[str, ...]] = field(default_factory=set)  # the transformations that a gradient passes
    climbing: list[str] = field(default_factory=list)  # parameters that move up their gradient
    dropped: dict[str, Dropped] = field(default_factory=dict)  # state whose new value is not kept
    repeated_draws: list[str] = field(default_factory=list)  # the lines that draw alike in two steps

    def of(self, kind: str) -> list[Event]:
        return [each for each in self.events if each.kind == kind]
