"""A DTensor: one rank's shard, with its place on the mesh."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from conformance.errors import InputError
from conformance.tensors import views
from conformance.tensors.tensor import Array, LazyTensor, Shape


class Cut(NamedTuple):
    """What one dimension of the mesh does to a tensor."""

    placement: str  # PyTorch's name: Shard, _StridedShard, Replicate or Partial
    axis: int | None  # none where each rank has all of it
    coordinate: int  # of this rank


@dataclass(frozen=True, eq=False, kw_only=True)
class Sharded(LazyTensor):
    """It reads as the whole tensor, where the other shards can be had."""

    local: LazyTensor
    cuts: tuple[Cut, ...]

    @property
    def place(self) -> tuple[int, ...]:
        """Equal for the ranks that should hold the same values."""
        return tuple(cut.coordinate for cut in self.cuts if cut.placement != "Replicate")


def shard_alone(shape: Shape, local: LazyTensor, cuts: tuple[Cut, ...]) -> Sharded:
    """As it lies in one rank's file."""

    def read(start: int, stop: int) -> Array:
        if local.shape != shape or any(cut.placement == "Partial" for cut in cuts):
            raise InputError(
                f"a file holds only one rank's shard of a DTensor of shape {list(shape)}; "
                "pass the folder with the files of all ranks"
            )
        return local.read(start, stop)

    return Sharded(shape, local.dtype, read, local=local, cuts=cuts)


def assembled(shards: Sequence[Sharded]) -> LazyTensor:
    """The whole tensor, from one shard for each place."""
    cuts = [cut for cut in shards[0].cuts if cut.placement != "Replicate"]
    if any(cut.axis is None for cut in cuts):
        raise InputError("it is a sum that the ranks have yet to take")
    # The mesh's last dimension cuts last, but for FSDP's cut of what tensor parallelism has cut already.
    order = sorted(range(len(cuts)), key=lambda index: cuts[index].placement == "_StridedShard")

    def joined(group: Sequence[Sharded], depth: int) -> LazyTensor:
        if depth == len(order):
            return group[0].local
        parts = defaultdict(list)
        for shard in group:
            parts[shard.place[order[depth]]].append(shard)
        pieces = [joined(parts[coordinate], depth + 1) for coordinate in sorted(parts)]
        filled = [piece for piece in pieces if piece.size] or pieces[:1]
        return views.join(filled, (cuts[order[depth]].axis or 0) % len(shards[0].shape))

    whole = joined(shards, 0)
    if whole.shape != shards[0].shape and shards[0].size:
        raise InputError(
            f"the shards make {list(whole.shape)} of {list(shards[0].shape)}; is a file missing?"
        )
    return views.reshape(whole, shards[0].shape)
