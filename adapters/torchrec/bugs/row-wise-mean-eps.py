import os
import sys
from tempfile import TemporaryDirectory

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan


def run(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    config = EmbeddingBagConfig(4, 4, "table", feature_names=["f"], pooling=PoolingType.MEAN)
    bags = EmbeddingBagCollection([config], device=torch.device("meta"))
    plan = construct_module_sharding_plan(bags, {"table": row_wise()}, local_size=2, device_type="cpu")
    model = DistributedModelParallel(bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}))
    model.load_state_dict({"embedding_bags.table.weight": torch.ones(4, 4)})
    one_id = KeyedJaggedTensor(["f"], torch.tensor([0]), lengths=torch.tensor([1]))
    got, expected = model(one_id).values()[0, 0].item(), 1.0
    torch.distributed.barrier()
    if rank == 0:
        print("got", got, "expected", expected)
        assert got == expected


os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
with TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(run, (f"{folder}/store",), nprocs=2, start_method="fork")
