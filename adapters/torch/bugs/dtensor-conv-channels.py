import os
import sys
from tempfile import TemporaryDirectory

import torch
from torch.distributed.tensor import Shard, distribute_tensor


def run(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    x = distribute_tensor(torch.ones(1, 1, 1, 1), mesh)
    weight = distribute_tensor(torch.arange(4.0).view(4, 1, 1, 1), mesh, [Shard(0)])  # by output channel
    got, expected = (
        torch.nn.functional.conv2d(x, weight).full_tensor().flatten().tolist(),
        [0.0, 1.0, 2.0, 3.0],
    )
    torch.distributed.barrier()
    if rank == 0:
        print("got", got, "expected", expected)
        assert got == expected


os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
with TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(run, (f"{folder}/store",), nprocs=2, start_method="fork")
