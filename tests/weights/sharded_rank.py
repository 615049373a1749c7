"""One of the two ranks of test_sharded_modules_on_two_ranks."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from conformance import snapshot, verify_changed, verify_synced


def check(wrap, rank):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))  # 3 rows do not divide by 2 ranks
    model = wrap(copy.deepcopy(plain))
    verify_synced(model, plain).assert_ok()

    before = snapshot(model, digest=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    model(torch.randn(4, 5)).square().sum().backward()
    optimizer.step()
    verify_changed(before, model).assert_ok()
    assert verify_synced(model, plain, previous=before).diagnosis == ("no sync: the target is as it was",)

    # Every rank must see what happened to the part that only one holds.
    if not isinstance(model, nn.parallel.DistributedDataParallel):
        first = next(model.parameters()).detach()
        if rank == 1:
            (first.to_local() if hasattr(first, "to_local") else first).view(-1)[0] = torch.nan
        assert [row.state for row in verify_changed(before, model).rows].count("non-finite") == 1


def main(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for wrap in [
        nn.parallel.DistributedDataParallel,
        lambda model: fully_shard(model, mesh=mesh),
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        lambda model: parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}),
    ]:
        check(wrap, rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
