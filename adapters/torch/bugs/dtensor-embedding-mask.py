import os
import sys
from tempfile import TemporaryDirectory

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def run(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2))
    ids = distribute_tensor(torch.tensor([3, 0, 1, 2]), mesh, [Replicate(), Shard(0)])
    table = distribute_tensor(torch.arange(4.0).view(4, 1), mesh, [Shard(0), Replicate()])
    rows = torch.nn.functional.embedding(ids, table).full_tensor()  # it raises
    got, expected = rows.flatten().tolist(), [3.0, 0.0, 1.0, 2.0]
    torch.distributed.barrier()
    if rank == 0:
        print("got", got, "expected", expected)
        assert got == expected


os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
with TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(run, (f"{folder}/store",), nprocs=4, start_method="fork")
