import os
import sys
from tempfile import TemporaryDirectory

import torch


def run(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    x = torch.full((8,), float(rank))[::2]
    torch.distributed.broadcast(x, src=1)
    got, expected = x.tolist(), [1.0] * 4
    torch.distributed.barrier()
    if rank == 0:
        print("got", got, "expected", expected)
        assert got == expected


os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
with TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(run, (f"{folder}/store",), nprocs=2, start_method="fork")
