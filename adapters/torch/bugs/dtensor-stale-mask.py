import os
import sys
from tempfile import TemporaryDirectory

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def run(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2))
    ids = distribute_tensor(torch.tensor([3, 0, 1]), mesh)
    for columns in (Shard(1), Replicate()):
        table = distribute_tensor(torch.arange(8.0).view(4, 2), mesh, [Shard(0), columns])
        rows = torch.nn.functional.embedding(ids, table).full_tensor()  # the second time, it raises
    got, expected = rows[:, 0].tolist(), [6.0, 0.0, 2.0]
    torch.distributed.barrier()
    if rank == 0:
        print("got", got, "expected", expected)
        assert got == expected


os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
with TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(run, (f"{folder}/store",), nprocs=4, start_method="fork")
