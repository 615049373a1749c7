"""Where TorchRec falls short on the CPU, in plain TorchRec. Every test asserts the right value.

Run as a script, this file is one of two ranks.
"""

import json
import os
import subprocess
import sys
from importlib import metadata, util

import pytest

INSTALLED = metadata.version("torchrec") if util.find_spec("torchrec") else ""
pytestmark = [
    pytest.mark.torchrec,
    pytest.mark.full,
    pytest.mark.skipif(not INSTALLED, reason="TorchRec is not installed"),
]


def bug(name):
    return pytest.mark.xfail(reason=name, raises=AssertionError, strict=True)


def row_wise_ones(pooling):
    """A table of ones, split by rows."""
    import torch
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, PoolingType
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
    from torchrec.distributed.types import ShardingPlan

    config = EmbeddingBagConfig(4, 4, "table", feature_names=["f"], pooling=PoolingType[pooling])
    bags = EmbeddingBagCollection([config], device=torch.device("meta"))
    plan = construct_module_sharding_plan(bags, {"table": row_wise()}, local_size=2, device_type="cpu")
    model = DistributedModelParallel(bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}))
    model.load_state_dict({"embedding_bags.table.weight": torch.ones(4, 4)})
    return model


def look_up_row_0(model, examples):
    import torch
    from torchrec import KeyedJaggedTensor

    ids = torch.zeros(examples, dtype=torch.long)
    return model(KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))).values()


def backward_error(examples):
    pooled = look_up_row_0(row_wise_ones("SUM"), examples)
    try:
        pooled.sum().backward()
    except RuntimeError as error:
        return str(error)
    return None


def be_rank(rank, store):
    import torch
    import torchrec  # noqa: F401 - registers FBGEMM's operators

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    lookup = "fbgemm::split_embedding_codegen_forward_unweighted_pt2_wrapper"
    seen = {
        "sum": look_up_row_0(row_wise_ones("SUM"), 1)[0, 0].item(),
        "mean": look_up_row_0(row_wise_ones("MEAN"), 1)[0, 0].item(),
        "kernels": [
            key for key in ("CPU", "Meta") if torch._C._dispatch_has_kernel_for_dispatch_key(lookup, key)
        ],
        "equal batches": backward_error(examples=2),
        "unequal batches": backward_error(examples=1 + rank),
    }
    print(json.dumps(seen), flush=True)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What rank 0 saw."""
    store = tmp_path_factory.mktemp("ranks") / "store"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, rank, store], env=environment, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        return json.loads(ranks[0].communicate(timeout=300)[0].splitlines()[-1])
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def test_the_neighbouring_settings_work(seen):
    assert (seen["sum"], seen["equal batches"], seen["kernels"][0]) == (1.0, None, "CPU")


@bug("row-wise-mean-eps")
def test_the_mean_of_one_row_is_that_row(seen):
    assert seen["mean"] == 1.0


@bug("row-wise-unequal-batches")
def test_row_wise_backward_takes_unequal_batches(seen):
    assert seen["unequal batches"] is None


@bug("lookup-not-traceable")
def test_a_lookup_can_be_traced(seen):
    assert seen["kernels"] == ["CPU", "Meta"]


if __name__ == "__main__":
    be_rank(int(sys.argv[1]), sys.argv[2])
