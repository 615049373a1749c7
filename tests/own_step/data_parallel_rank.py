"""One of the two ranks of test_ranks.py."""

import sys
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import torch.distributed as dist
from own_steps import F, examples, mlp, nn, torch, training
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verdicts import assert_right, assert_wrong

CLIPPED = {"settings": {"clip_norm": 0.05}}


def body():
    return mlp(nn.Dropout(0.1), nn.GELU())


def replicated():
    return nn.parallel.DistributedDataParallel(body())


def sharded(**options):
    model, mesh = body(), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def own_share(ignored=0):
    inputs, labels = [examples() for _ in range(2)][dist.get_rank()]
    labels[: ignored * dist.get_rank()] = -100
    return inputs, labels


def over_all_ranks(run, batch):
    dist.all_reduce(count := (batch[1] >= 0).sum())
    return F.cross_entropy(run["model"](batch[0]), batch[1], reduction="sum") * 2 / count


def accumulating(syncs, ignored=0):
    def step(run, batch):
        run["optimizer"].zero_grad()
        total, count = 0.0, sum((labels >= 0).sum() for _, labels in batch)
        for is_synced, (inputs, labels) in zip(syncs, batch, strict=True):
            with nullcontext() if is_synced else run["model"].no_sync():
                (loss := F.cross_entropy(run["model"](inputs), labels, reduction="sum") / count).backward()
            total += loss.item()
        run["optimizer"].step()
        return total

    return training(model=replicated, batch=lambda: [own_share(ignored), own_share()]) | {"step": step}


def clip_own_shards(run):
    grads = [each.grad.to_local() for each in run["model"].parameters()]
    torch._foreach_mul_(grads, min(1.0, 0.05 / float(nn.utils.get_total_norm(grads))))


def around_the_wrapper(run, batch):
    return F.cross_entropy(run["model"].module(batch[0]), batch[1])


def detaching(run, batch):
    logits = run["model"](batch[0])
    return F.cross_entropy(logits / logits.std().detach(), batch[1])


def main(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for model in (replicated, sharded):
        result = assert_right(training("zero backward clip step", model=model, batch=own_share, **CLIPPED))
        assert {"derivative", "precision", "clip", "update", "rows"} <= {row.group for row in result.rows}
        assert ([layer.name for layer in result.layers], result.in_running_order) == (["0", "3"], True)
        assert_right(training(model=model, batch=lambda: own_share(5), loss=over_all_ranks))
        assert_wrong(training(model=model, batch=lambda: own_share(5)), "mean of means.* rank")
        result = assert_wrong(training(model=model, batch=own_share, loss=detaching), "detach")
        assert [layer.stages["gradient"].ok for layer in result.layers] == [False, False]
    assert_right(accumulating([False, True]))
    assert_wrong(accumulating([False, True], ignored=5), "mean of means")
    halved = training(model=replicated, batch=own_share, loss=lambda *given: over_all_ranks(*given) / 2)
    assert_wrong(halved, "divided again by the number of ranks")
    assert_wrong(accumulating([False, False]), "ranks end with other values")
    assert_wrong(training(model=replicated, batch=own_share, loss=around_the_wrapper), "ranks end with other")
    assert_wrong(
        training("zero backward", clip_own_shards, "step", model=sharded, batch=own_share, **CLIPPED), "clip"
    )
    in_bf16 = dist.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert_right(training(model=lambda: sharded(mp_policy=in_bf16), batch=own_share))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
