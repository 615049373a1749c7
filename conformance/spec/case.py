"""A case: everything that decides what some training steps should give."""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from conformance.errors import InputError
from conformance.spec import limits
from conformance.spec.base import Count, NonNegative, Positive, Real, Shape, Size, Spec
from conformance.spec.layers import (
    Model,
    Unused,
    calls,
    output_shape,
    param_shapes,
    sparse_params,
)
from conformance.spec.loop import (
    EMA,
    ClipNorm,
    ClipValue,
    Group,
    Injection,
    Layout,
    LossScaler,
    Resume,
    Schedule,
)
from conformance.spec.losses import Loss, output_problems
from conformance.spec.optimizers import LBFGS, Muon, Optimizer, RowwiseAdagrad, Slot, SparseAdam
from conformance.spec.precision import PrecisionName
from conformance.spec.wiring import inside, masked_lengths, wiring_problems

Kernel = Literal[
    "any", "channels-last-pooling", "cudnn-attention", "cudnn-convolution", "efficient-attention",
    "flash-attention", "matrix-product", "multi-tensor", "sorted-embedding", "split-k", "tensor-cores",
    "vectorised-norm", "wide-softmax",
]  # fmt: skip
"""The kernel that a case is shaped to reach. Where the device has it, a run has to show that it ran."""


class Data(Spec, frozen=True):
    """One step's input, examples first. It is token ids if the model starts with an embedding."""

    shape: Annotated[tuple[Size, ...], Meta(min_length=1)]
    mean: Real = 0.0
    scale: NonNegative = 1.0
    whole_numbers: bool = False  # gives ties and exact zeros, for cases about kinks
    micro_batches: tuple[Size, ...] = ()  # sizes to accumulate over

    def _problems(self) -> Iterator[str]:
        if self.micro_batches and sum(self.micro_batches) != self.shape[0]:
            yield f"micro-batches {self.micro_batches} do not add up to {self.shape[0]} examples"


class Start(Spec, frozen=True):
    """The state before the first step."""

    steps_done: Count = 3  # 0 is a fresh optimizer, with no slots yet
    gradient_scale: Positive = 0.05  # the size of the gradients that filled the slots
    weight_scale: Positive = 1.0


class Case(Spec, frozen=True, kw_only=True):
    """Everything that decides what some training steps should give. Its inputs follow from name and seed.

    Attributes:
        groups: Other optimizers, for the parameters that match a glob. The first that matches counts.
        frozen: Globs of the parameters that do not train, as in `("base.*",)`.
        skip_nonfinite: Whether a step with a non-finite gradient is skipped even without a `scaler`.
        precision: "bf16" and "fp16" keep the weights in 16 bits; the two with "-autocast" do not.
    """

    name: str
    model: Model
    data: Data
    loss: Loss
    optimizer: Optimizer
    groups: tuple[Group, ...] = ()
    frozen: tuple[str, ...] = ()
    schedule: Schedule | None = None
    clip: ClipNorm | ClipValue | None = None
    scaler: LossScaler | None = None
    skip_nonfinite: bool = False
    ema: EMA | None = None
    injections: tuple[Injection, ...] = ()
    resume: Resume | None = None
    precision: PrecisionName = "float32"
    layout: Layout = "contiguous"
    kernel: Kernel = "any"
    start: Start = Start()
    steps: Size = 3
    seed: Count = 0
    traits: ClassVar = ("mixed_optimizers", "long_sums", "thin_images")

    @property
    def mixed_optimizers(self) -> bool:
        """Whether a group is of another kind. `RowwiseAdagrad` implies that, so it does not count there."""
        kinds = {type(group.optimizer) for group in self.groups} - {type(self.optimizer)}
        return bool(kinds) and not isinstance(self.optimizer, RowwiseAdagrad)

    @property
    def long_sums(self) -> bool:
        """Whether a kernel may add up so many terms that a sum in 16 bits falls behind."""
        return limits.longest_running_sum(self.model, self.data.shape) >= 100

    @property
    def thin_images(self) -> bool:
        """Whether a layer takes images with an axis of length 1, whose strides fit several layouts."""
        return any(len(shape) > 3 and 1 in shape[2:] for _, shape in calls(self.model, self.data.shape))

    def trainable(self) -> dict[str, Shape]:
        shapes = param_shapes(self.model).items()
        return {name: shape for name, shape in shapes if not any(fnmatchcase(name, g) for g in self.frozen)}

    def optimizer_for(self, param: str) -> Optimizer:
        return next((g.optimizer for g in self.groups if fnmatchcase(param, g.match)), self.optimizer)

    def slots(self) -> dict[str, dict[str, Slot]]:
        """The slots of each trainable parameter, with their shapes filled in."""
        return {
            param: {
                name: slot._replace(shape=shape) if slot.shape is None else slot
                for name, slot in self.optimizer_for(param).slots(shape).items()
            }
            for param, shape in self.trainable().items()
        }

    def _problems(self) -> Iterator[str]:
        # Lazily, since each kind of check relies on those before it.
        kinds = limits.structure_problems(self.model), self._model_problems(), self._size_problems()
        for problem in chain(*kinds, self._loop_problems()):
            yield f"{self.name}: {problem}"

    def _size_problems(self) -> Iterator[str]:
        passes = self.steps * max(len(self.data.micro_batches), 1)
        yield from limits.over(passes, limits.MOST_PASSES, "steps, counting each micro-batch as one,")
        yield from limits.over(len(self.data.shape), limits.MOST_AXES, "axes")
        values = self.steps * limits.values_per_step(self.model, self.data.shape, self.loss)
        yield from limits.over(values, limits.MOST_VALUES, "weights and activations, over all steps,")
        if isinstance(self.optimizer, LBFGS):
            pairs, weights = self.optimizer.history_size, sum(map(math.prod, self.trainable().values()))
            yield from limits.over(pairs, limits.MOST_ITERATIONS, "pairs in the history of LBFGS")
            values = 2 * pairs * weights * self.steps
            yield from limits.over(values, limits.MOST_VALUES, "values in that history, over all steps,")
        most_done = limits.MOST_SCHEDULED if self.schedule else limits.MOST_STEPS_DONE
        yield from limits.over(self.start.steps_done, most_done, "steps done")
        for optimizer in (self.optimizer, *(group.optimizer for group in self.groups)):
            if isinstance(optimizer, Muon):
                yield from limits.over(optimizer.ns_steps, limits.MOST_ITERATIONS, "iterations of Muon")

    def _model_problems(self) -> Iterator[str]:
        yield from wiring_problems(self.model)
        shapes, unused = param_shapes(self.model), inside(self.model, Unused)
        for injection in self.injections:
            if any(injection.param in layer.param_shapes() for layer in unused):
                yield f"{injection.param} is unused, so it has no gradient for an injection"
        smallest = min(self.data.micro_batches or self.data.shape[:1])
        try:
            yield from output_problems(self.loss, output_shape(self.model, (smallest, *self.data.shape[1:])))
        except InputError as error:
            yield str(error)
        masked = masked_lengths(self.model, self.data.shape)
        yield from (
            f"{x} attention has several lengths, and the batch one" for x in masked if len(masked[x]) > 1
        )
        for glob in (*self.frozen, *(group.match for group in self.groups)):
            if not any(fnmatchcase(name, glob) for name in shapes):
                yield f"{glob!r} matches no parameter; they have names such as {next(iter(shapes), '')!r}"

    def _loop_problems(self) -> Iterator[str]:
        trainable = self.trainable()
        if not trainable:
            yield "no parameter trains"
        if any(isinstance(o, LBFGS) for group in self.groups for o in (self.optimizer, group.optimizer)):
            yield "LBFGS trains all parameters as one vector, so its case can have no groups"
        for name, shape in trainable.items():
            optimizer = self.optimizer_for(name)
            if isinstance(optimizer, Muon) and len(shape) != 2:
                yield f"Muon trains matrices only, and {name} is none"
            if isinstance(optimizer, SparseAdam) and name not in sparse_params(self.model):
                yield f"SparseAdam trains sparse embeddings only, and {name} is none"
            if isinstance(optimizer, RowwiseAdagrad) and (
                len(shape) != 2 or shape[1] % optimizer.column_shards
            ):
                yield f"{name} is no table with {optimizer.column_shards} shards for RowwiseAdagrad"
        if self.resume and self.resume.after_step >= self.steps:
            yield "no step follows the resume"
        if len({injection.step for injection in self.injections}) < len(self.injections):
            yield "a step can have one injection"
        for injection in self.injections:
            in_range = injection.micro_batch < max(len(self.data.micro_batches), 1)
            if not (in_range and injection.step <= self.steps and injection.param in trainable):
                yield f"{injection!r} names no step, micro-batch and trainable parameter of the case"
