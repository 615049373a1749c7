"""A trial is one step that is run in some special way. What to ask for, and what comes back."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from conformance.results.finding import Finding
from conformance.tensors.tensor import Array, Tensors

Path = tuple[Any, ...]  # the keys that lead to an array in a batch
Draws = dict[Hashable, list[Any]]  # random numbers, in order for each kind of draw

# Rounding may flip a ReLU or a router, and noise flips it in about a third of the runs. That takes more.
FEW_NOISY_RUNS, MANY_NOISY_RUNS = 4, 20
_SHAKE = _LEAST_SIZE = 1e-2


class CannotRun(Exception):
    """The step works as the user runs it, but not in the way that a trial asks for."""


class Shift(NamedTuple):
    """A small move of some parameters along a random direction."""

    size: float
    params: frozenset[str]
    first_call: int | None = None  # instead of these, move what is computed from them, from this call on


def move_scale(rms: float) -> float:
    """What a shift's size is a share of, for a parameter of this typical size."""
    return rms + _LEAST_SIZE


def shake_size(rms: float) -> float:
    """A hundredth of that, or of 1 if the parameter is all but zero."""
    return _SHAKE * (move_scale(rms) if rms > _LEAST_SIZE / 10 else 1)


@dataclass(frozen=True)
class Trial:
    """One step of a new run, in which no optimizer changes a weight."""

    batch: int = 0
    after: int = 0  # steps that come before it, which change no weight either
    edits: Mapping[Path, Array] = field(default_factory=dict)  # arrays that replace the batch's own
    anew: bool = False  # the step itself is run, and no graph that it left is replayed
    compiled: bool = False  # where the user compiles; this rules out all that follows
    wide: bool = False  # in float64
    checkpointed: bool = True  # where the user checkpoints
    dropout: bool = True  # if not, every draw of real numbers is a constant, and outputs are tapped
    draws: Draws | None = None  # those of another trial, to take in place of its own
    noise: int | None = None  # the seed of the rounding noise to add
    gain: float = 1.0  # on that noise
    shaken: frozenset[str] = frozenset()  # parameters to move off any special point, such as zero
    shift: Shift | None = None
    surveyed: bool = False
    replayed: bool = False  # each kernel
    traced: bool = False
    debugged: bool = False  # raise CannotRun at the operation whose backward gives NaN


class Objective(NamedTuple):
    """A loss and the parameters that are trained on it. A GAN has two."""

    params: frozenset[str]
    passes: tuple[int, ...]  # the backward passes that add up to it
    loss: float


class Call(NamedTuple):
    """An operation of the forward pass on something that needs a gradient."""

    op: str
    module: str
    line: str  # as in "model.py:12"
    inputs: tuple[int | str, ...]  # the calls that made them, or the names of parameters
    kind: str = ""  # "cut", "custom", "hook" or "grad" where its gradient need not be its derivative

    @property
    def label(self) -> str:
        return f"{self.module}:{self.op}" if self.module else self.op

    def __str__(self) -> str:
        return self.op + (f" in {self.module}" if self.module else "") + f" ({self.line})"


class Segment(NamedTuple):
    """One use of activation checkpointing."""

    line: str
    keeps_generators: bool
    is_cut_off: bool = False  # it is reentrant, and none of its inputs needs a gradient


class Tap(NamedTuple):
    """One call of a module, or of a log-softmax."""

    module: str | None
    input_norm: float | None
    output: Array  # with the last axis folded into one number
    favoured: list[Array]  # the place on that axis that the gradient raises most; negative if it has none
    time_first: tuple[int, ...] = ()  # its input's shape, if it takes the first axis for time


class Weighing(NamedTuple):
    """How one backward pass weighs the terms of a loss: a softmax's labels, or a mean's elements."""

    backward_pass: int
    has_labels: bool
    size: int
    terms: int  # of those, the ones that are not masked
    weight: float | None  # of each, if all have the same


@dataclass
class Survey:
    """What kind of step it is."""

    unit: float = 0.0  # the roundoff of its narrowest format
    peak: int = 0  # floating-point elements that it held at once
    draws: Draws = field(default_factory=dict)
    is_random: bool = False
    has_batch_norm: bool = False
    has_routing: bool = False  # it chooses what to compute, by a top-k or by the toss of a coin
    labels: list[Array] = field(default_factory=list)  # of each cross-entropy; negative where ignored
    picked: list[Array] = field(default_factory=list)  # where `gather` takes one of the last axis
    weighings: list[Weighing] = field(default_factory=list)
    ran: dict[str, None] = field(default_factory=dict)  # parameters as they are used, and modules as they end


@dataclass
class Outcome:
    """Of a trial. Losses and gradients are means over the ranks, without a loss scale."""

    returned: float | None = None
    objectives: list[Objective] = field(default_factory=list)
    passes: int = 0
    devices: int = 1  # that one process spreads those over
    grads: Tensors = field(default_factory=dict)
    lengths: dict[str, float] = field(default_factory=dict)  # of the gradients
    buffers: Tensors = field(default_factory=dict)  # those that the step changed
    generators: object = None  # their fingerprint after the step
    is_random: bool = False  # it drew something that `dropout=False` cannot hold still
    is_scaled: bool = False
    scale: float = 1.0
    is_compiled: bool = False
    checkpoints: list[Segment] = field(default_factory=list)
    # The gradient along a shift, and the length of its terms: by parameter, or for calls by backward pass.
    slopes: dict[int | str, tuple[float, float]] = field(default_factory=dict)
    blur: float = 0.0  # what rounded constants of the backward pass may add to their sum
    survey: Survey = field(default_factory=Survey)
    kernels: list[Finding] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    terms: dict[str, list[float]] = field(default_factory=dict)  # scalars that got a gradient, by line
    held: set[str] = field(default_factory=set)  # the declarations that matched a call
    taps: list[Tap] = field(default_factory=list)
    masked: list[Array] = field(default_factory=list)  # from each model of transformers that got a mask


class Param(NamedTuple):
    size: int
    ndim: int
    trainable: bool
    in_training_mode: bool
    library: str  # the installed package whose model holds it, if any
