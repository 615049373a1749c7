"""Whole arrays into and out of the shards that the ranks hold."""

import numpy as np
import torch
from torchrec.distributed.types import Shard

from conformance.spec import Array, Shape

from ..torch.device import to_numpy
from ..torch.group import gather

Shards = list[Shard]  # this rank's part of one tensor, which may be nothing


def fill(shards: Shards, whole: Array) -> None:
    for shard in shards:
        shard.tensor.detach().copy_(torch.tensor(whole[_region(shard)]))


def assembled(shards: Shards, shape: Shape) -> Array:
    """Every rank must make the same call. What no shard covers is NaN."""
    own = [(_region(shard), to_numpy(shard.tensor)) for shard in shards]
    pieces = [piece for of_rank in gather(own) for piece in of_rank]
    whole = np.full(shape, np.nan, pieces[0][1].dtype)
    for region, values in pieces:
        whole[region] = values
    return whole


def _region(shard: Shard) -> tuple[slice, ...]:
    starts, sizes = shard.metadata.shard_offsets, shard.metadata.shard_sizes
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
