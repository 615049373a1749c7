"""One of the two ranks of test_sharded_modules_on_two_ranks."""

import contextlib
import copy
import sys
import tracemalloc
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from conformance import snapshot, verify_changed, verify_replicas, verify_synced
from conformance.errors import InputError
from conformance.weights import sources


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


def check_files(model, rank, folder):
    """Both ways of saving without a gather."""
    folder.mkdir(exist_ok=True)
    dcp.save(model.state_dict(), checkpoint_id=folder / "distributed")
    (folder / "ranks").mkdir(exist_ok=True)
    torch.save(model.state_dict(), own := folder / f"ranks/model_world_size_2_rank_{rank}.pt")
    dist.barrier()
    verify_synced(model, folder / "distributed").assert_ok()
    verify_synced(folder / "ranks", folder / "distributed").assert_ok()
    with pytest.raises(InputError, match="only one rank's shard"):
        verify_synced(model, own)


def check_no_rank_holds_the_model(mesh, rank):
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(96)))
    model = fully_shard(copy.deepcopy(plain), mesh=mesh)
    held, most, gather = weakref.WeakSet(), 0, DTensor.full_tensor

    def counting(tensor):
        nonlocal most
        held.add(whole := gather(tensor))
        most = max(most, len(held))
        return whole

    tracemalloc.start()
    with (
        mock.patch.object(DTensor, "full_tensor", counting),
        mock.patch.object(sources, "retain_freed_chunks"),
    ):
        verify_synced(model, plain).assert_ok()
        verify_changed(snapshot(model, digest=True), model)
    assert 0 < most <= 2
    assert tracemalloc.get_traced_memory()[1] < 32 * 256 * 256 * 4  # NumPy holds under a third
    tracemalloc.stop()

    # One rank alone has a fault to explain, and reads all tensors again for that.
    if rank:
        plain[7].weight.data = plain[30].weight.data.clone()
    assert verify_synced(model, plain).diagnosis == (("swapped: 7.weight",) if rank else ())
    with pytest.raises(InputError) if rank else contextlib.nullcontext():
        verify_synced(model, "absent.pt" if rank else plain)


def check_replicas(mesh, rank, folder):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6))
    assert verify_replicas(fully_shard(copy.deepcopy(plain), mesh=mesh)).status == "inconclusive"
    both = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    for model in (plain, fully_shard(copy.deepcopy(plain), mesh=both)):
        model[1].running_mean += rank
        verify_replicas(model).assert_ok()
        bias = model[0].bias.detach()
        (bias.to_local() if isinstance(bias, DTensor) else bias)[0] += rank * 1e-6
        assert verify_replicas(model).diagnosis == ("differs in rank 0, rank 1: 0.bias",)
    folder.mkdir(exist_ok=True)
    torch.save(model.state_dict(), folder / f"rank{rank}.pt")
    dist.barrier()
    with pytest.raises(InputError, match=r"'0\.bias' differs between ranks"):
        snapshot(folder)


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
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1))  # one rank has nothing of the last layer
    check_files(fully_shard(copy.deepcopy(model), mesh=mesh), rank, Path(f"{store}-fsdp"))
    check_files(parallelize_module(model, mesh, {"1": RowwiseParallel()}), rank, Path(f"{store}-tensor"))
    check_no_rank_holds_the_model(mesh, rank)
    check_replicas(mesh, rank, Path(f"{store}-replicas"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
