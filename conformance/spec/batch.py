"""What a trainer is given for one step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.spec.base import Shape
from conformance.spec.loop import Injection
from conformance.spec.losses import CTC, CrossEntropy, Loss
from conformance.spec.record import Array, Arrays


@dataclass(frozen=True)
class MicroBatch:
    """The examples of one forward and backward pass."""

    arrays: Arrays  # "input", "target" and what layers ask for, such as "mask"; examples first
    share: float  # its mean loss times this is its part of the batch's loss

    def differentiable(self) -> list[str]:
        """The arrays whose gradients are due: the float ones, but for the target."""
        return [name for name, x in self.arrays.items() if name != "target" and x.dtype.kind not in "biu"]


@dataclass(frozen=True)
class Batch:
    """One step's micro-batches, whose gradients add up, and the injection that is due in it."""

    micro_batches: tuple[MicroBatch, ...]
    injection: Injection | None = None
    label: str = ""  # of the case, seed and step. The oracle draws its own dropout masks from it

    def shard(self, loss: Loss, index: int, count: int) -> "Batch":
        """One data-parallel rank's rows of each micro-batch. Shares stay relative to the whole batch."""
        total = sum(loss_weight(loss, micro.arrays) for micro in self.micro_batches)
        rows = [
            {name: np.array_split(x, count)[index] for name, x in micro.arrays.items()}
            for micro in self.micro_batches
        ]
        return replace(self, micro_batches=tuple(MicroBatch(p, loss_weight(loss, p) / total) for p in rows))


def make_batch(loss: Loss, micro_batches: Sequence[Arrays], injection: Injection | None = None) -> Batch:
    return Batch(tuple(MicroBatch(arrays, 0.0) for arrays in micro_batches), injection).shard(loss, 0, 1)


def injected(injection: Injection, shape: Shape) -> Array:
    """What to add to the gradient: zeros but for the first element."""
    addend = np.zeros(shape, np.float32)
    addend.flat[0] = float(injection.value)
    return addend


def loss_weight(loss: Loss, arrays: Arrays) -> float:
    """What the loss's mean divides by."""
    target = arrays["target"]
    if isinstance(loss, CTC):
        return len(target)
    if not isinstance(loss, CrossEntropy):
        return target.size
    labels = target[target != loss.ignore_index]
    return float(np.take(loss.class_weights, labels).sum()) if loss.class_weights else labels.size
