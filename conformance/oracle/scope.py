"""What a layer can see besides its input."""

from dataclasses import dataclass

from conformance.oracle.tensor import Tensor
from conformance.spec import Arrays


@dataclass(frozen=True)
class Scope:
    params: dict[str, Tensor]
    buffers: dict[str, Tensor]  # layers replace the entries that they update
    batch: Arrays
    inputs: dict[str, Tensor]  # those of the batch's arrays whose gradients are due

    def param(self, layer: str, role: str = "weight") -> Tensor:
        return self.params[f"{layer}.{role}"]


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    """Shaped to broadcast along axis 1."""
    return vector.reshape(-1, *(1,) * (len(like.shape) - 2))
