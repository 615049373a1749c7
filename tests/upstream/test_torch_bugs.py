"""Each bug that the PyTorch adapter declares, in plain PyTorch. Every test asserts the right value."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim


def bug(name, since="2.10", fixed="99"):
    affected = since <= torch.__version__ < fixed  # it compares as a version
    return pytest.mark.xfail(affected, reason=name, raises=AssertionError, strict=True)


def with_gradient(weight, gradient):
    weight = nn.Parameter(weight)
    weight.grad = torch.empty_like(weight).copy_(gradient)
    return weight


@bug("fused-sgd-16-bit", fixed="2.14.1")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_sgd_moves_16_bit_weights(dtype):
    weight = with_gradient(torch.ones(64, dtype=dtype), 1)
    optim.SGD([weight], lr=0.5, fused=True).step()
    assert weight.tolist() == [0.5] * 64


@bug("fused-sgd-16-bit-momentum", fixed="2.14.1")
def test_fused_sgd_keeps_a_16_bit_momentum():
    weight = with_gradient(torch.ones(64, dtype=torch.bfloat16), 1)
    optimizer = optim.SGD([weight], lr=0.5, momentum=0.5, fused=True)
    momentum = torch.arange(128, dtype=torch.bfloat16)[:64]  # with room for what is written past its end
    optimizer.state[weight]["momentum_buffer"] = momentum
    optimizer.step()
    assert momentum.tolist() == [1 + n / 2 for n in range(64)]


@bug("fused-sgd-first-overflow")
def test_fused_sgd_starts_its_momentum_after_a_skipped_first_step(request):
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN; otherwise it may hold zeros
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    weight = nn.Parameter(torch.ones(64))
    optimizer, scaler = optim.SGD([weight], lr=0.1, momentum=0.9, fused=True), torch.amp.GradScaler("cpu")
    for gradient in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == pytest.approx([0.9] * 64)


@bug("fused-resume-layout")
def test_fused_sgd_resumes_into_channels_last():
    weight = with_gradient(torch.zeros(1, 2, 1, 2).to(memory_format=torch.channels_last), 0)
    optimizer = optim.SGD([weight], lr=1, momentum=0.5, fused=True)
    saved = {0: {"momentum_buffer": torch.tensor([2.0, 4, 6, 8]).view(1, 2, 1, 2)}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
    optimizer.step()
    assert weight.flatten().tolist() == [-1, -2, -3, -4]


@bug("fused-strided-parameter")
def test_fused_sgd_updates_a_strided_view():
    weight = with_gradient(torch.ones(8)[::2], 1)
    optim.SGD([weight], lr=0.5, fused=True).step()
    assert weight.tolist() == [0.5] * 4


@bug("foreach-nesterov-gradient")
def test_foreach_nesterov_leaves_the_gradient_alone():
    weight = with_gradient(torch.ones(1), 1)
    optim.SGD([weight], lr=0.1, momentum=0.9, nesterov=True, foreach=True).step()
    assert weight.grad.item() == 1


@bug("scalar-slots-float32")
def test_asgd_keeps_the_rate_of_float64_weights_in_float64():
    weight = with_gradient(torch.zeros(1, dtype=torch.float64), 1)
    optim.ASGD([weight], lr=0.1, lambd=0).step()
    assert weight.item() == -0.1


@bug("scalar-slots-narrowed-on-load")
def test_nadam_loads_the_product_that_it_saved():
    weight = with_gradient(torch.ones(1, dtype=torch.bfloat16), 1)
    optimizer = optim.NAdam([weight])
    optimizer.step()
    saved = optimizer.state[weight]["mu_product"].item()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[weight]["mu_product"].item() == saved


@bug("embedding-bag-frequency", fixed="2.14.1")
def test_a_bag_divides_each_gradient_by_its_own_frequency():
    bag = nn.EmbeddingBag(4, 1, mode="sum", scale_grad_by_freq=True)
    bag(torch.tensor([[1, 1, 3]])).sum().backward()
    assert bag.weight.grad.flatten().tolist() == [0, 1, 0, 1]


@bug("nearest-gradient-float64")
def test_nearest_sends_the_gradient_to_the_cell_that_it_read():
    x = torch.arange(26.0, dtype=torch.float64, requires_grad=True)
    cell = nn.functional.interpolate(x[None, None], 22)[0, 0, 11]
    cell.backward()
    assert x.grad.argmax().item() == cell.item()


@bug("antialias-one-column")
def test_antialiasing_keeps_the_rows_of_one_column_apart():
    column = nn.functional.interpolate(
        torch.arange(4.0).view(1, 1, 4, 1), (2, 1), mode="bilinear", antialias=True
    )
    assert column.flatten().tolist() == pytest.approx([5 / 7, 16 / 7])


@bug("scatter-max-counts-self")
def test_a_scattered_maximum_owes_nothing_to_the_value_that_it_leaves_out():
    x = torch.tensor([-1.0, 0.0], requires_grad=True)
    torch.zeros(1).scatter_reduce(0, torch.tensor([0, 0]), x, "amax", include_self=False).backward()
    assert x.grad.tolist() == [0, 1]


@bug("checkpoint-batchnorm-twice")
def test_checkpointing_updates_running_statistics_once():
    from torch.utils.checkpoint import checkpoint

    norm = nn.BatchNorm1d(1)
    checkpoint(norm, torch.tensor([[1.0], [3.0]]), use_reentrant=False).sum().backward()
    assert norm.running_mean.item() == pytest.approx(0.2)


@pytest.mark.full  # Dynamo takes seconds to load
@bug("compiled-step-float32")
def test_compiled_adam_keeps_float64():
    weight = with_gradient(torch.zeros(1, dtype=torch.float64), 1)
    torch.compile(optim.Adam([weight], lr=1, eps=0).step, backend="aot_eager")()
    assert weight.item() == pytest.approx(-1, rel=1e-12)


@pytest.mark.full
@bug("compiled-asgd-float64", fixed="2.14.1")
def test_compiled_asgd_goes_on_averaging_after_a_load():
    weight = with_gradient(torch.zeros(1, dtype=torch.float64), 1)
    optimizer = optim.ASGD([weight], t0=0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    torch.compile(optimizer.step, backend="aot_eager")()
    assert optimizer.state[weight]["mu"].item() == 1 / 2


@pytest.mark.full
@bug("compiled-grouped-mm-bf16-only")
def test_a_grouped_mm_in_float32_compiles():
    def product():
        ends = torch.tensor([1, 4], dtype=torch.int32)
        return nn.functional.grouped_mm(torch.ones(4, 8), torch.ones(2, 8, 8).mT, offs=ends)

    eager = product().tolist()
    try:
        compiled = torch.compile(product, backend="aot_eager")().tolist()
    except RuntimeError as error:
        if "Expected inputs of BF16 type" not in str(error):
            raise
        compiled = None
    assert compiled == eager


@pytest.mark.full  # it compiles C++
@bug("inductor-avg-pool-ceil")
def test_inductor_divides_a_short_last_window_by_its_own_size():
    x = torch.ones(1, 1, 4, requires_grad=True)
    torch.compile(nn.AvgPool1d(3, 2, ceil_mode=True))(x).sum().backward()
    assert x.grad[0, 0, -1].item() == pytest.approx(1 / 2)


# What follows runs on every rank of a 2 × 2 mesh, in processes forked from this file run as a script.


def broadcast_a_strided_view(mesh):
    x = torch.full((8,), float(mesh.get_rank()))[::2]
    torch.distributed.broadcast(x, src=3)
    return x.tolist()


def convolve_with_output_channels_split(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    x = distribute_tensor(torch.ones(1, 1, 1, 1), mesh["inner"])
    weight = distribute_tensor(torch.arange(4.0).view(4, 1, 1, 1), mesh["inner"], [Shard(0)])
    return nn.functional.conv2d(x, weight).full_tensor().flatten().tolist()


def look_up_with_rows_and_ids_split(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    ids = distribute_tensor(torch.tensor([3, 0, 1, 2]), mesh, [Replicate(), Shard(0)])
    table = distribute_tensor(torch.arange(4.0).view(4, 1), mesh, [Shard(0), Replicate()])
    return nn.functional.embedding(ids, table).full_tensor().flatten().tolist()


def look_up_the_same_ids_in_two_tables(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    ids = distribute_tensor(torch.tensor([3, 0, 1]), mesh)
    for columns in (Shard(1), Replicate()):
        table = distribute_tensor(torch.arange(8.0).view(4, 2), mesh, [Shard(0), columns])
        rows = nn.functional.embedding(ids, table).full_tensor()
    return rows[:, 0].tolist()


def assign_through_a_mask_with_columns_split(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    x = distribute_tensor(torch.tensor([[0.0, 1], [1, 0]]), mesh["inner"], [Shard(1)])
    x[x > 0] = 2
    return x.full_tensor().flatten().tolist()


ON_RANKS = [
    pytest.param(broadcast_a_strided_view, [3, 3, 3, 3], marks=bug("gloo-strided-broadcast")),
    pytest.param(convolve_with_output_channels_split, [0, 1, 2, 3], marks=bug("dtensor-conv-channels")),
    pytest.param(look_up_with_rows_and_ids_split, [3, 0, 1, 2], marks=bug("dtensor-embedding-mask")),
    pytest.param(
        look_up_the_same_ids_in_two_tables, [6, 0, 2], marks=bug("dtensor-stale-mask", fixed="2.12.1")
    ),
    pytest.param(
        assign_through_a_mask_with_columns_split, [0, 2, 2, 0], marks=bug("dtensor-masked-assignment")
    ),
]


@pytest.fixture(scope="module")
def seen_by_rank_0(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, __file__, folder], check=True, timeout=600)
    return json.loads((folder / "seen.json").read_text())


@pytest.mark.parametrize(("reproduction", "right"), ON_RANKS)
def test_on_four_ranks(seen_by_rank_0, reproduction, right):
    assert seen_by_rank_0[reproduction.__name__] == right


def run_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    seen = {}
    for reproduction, _ in (each.values for each in ON_RANKS):
        try:
            seen[reproduction.__name__] = reproduction(mesh)
        except (AssertionError, IndexError, RuntimeError) as error:
            seen[reproduction.__name__] = str(error)
    if rank == 0:
        Path(folder, "seen.json").write_text(json.dumps(seen))
    torch.distributed.barrier()


if __name__ == "__main__":
    import torch.distributed.tensor  # once, before the fork

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=4, start_method="fork")
