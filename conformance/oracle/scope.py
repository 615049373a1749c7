"""What a layer can see besides its input."""

from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.oracle.tensor import Tensor
from conformance.spec import Arrays, Experts


class Pass(NamedTuple):
    """Which forward pass of a run."""

    step: str = ""  # the batch's label
    rank: int = 0
    micro_batch: int = 0


Routing = tuple[Experts, Tensor, Tensor]  # each token's probabilities, and 1 for its chosen experts


@dataclass(frozen=True)
class Scope:
    params: dict[str, Tensor]
    buffers: dict[str, Tensor]  # layers replace the entries that they update
    batch: Arrays
    inputs: dict[str, Tensor]  # those of the batch's arrays whose gradients are due
    place: Pass = field(default_factory=Pass)
    masks: Arrays = field(default_factory=dict)  # each Dropout adds the one that it used
    routings: list[Routing] = field(default_factory=list)  # each Experts with a balancing loss adds its own

    def param(self, layer: str, role: str = "weight") -> Tensor:
        return self.params[f"{layer}.{role}"]


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    """Shaped to broadcast along axis 1."""
    return vector.reshape(-1, *(1,) * (len(like.shape) - 2))
