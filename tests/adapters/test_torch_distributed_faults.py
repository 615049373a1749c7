"""Bugs planted in real multi-rank PyTorch, under the unchanged adapter, by code that imports no fault.

The workers load this file as their adapter. Each bug is a mode of it, so that one group serves them all.
"""

from dataclasses import replace

import pytest
from patching import Patch, after_init, around, assert_caught, instead

from conformance import spec
from conformance.adapter import Mode
from conformance.adapters.torch import ADAPTER as TORCH
from conformance.cases import catalogue
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs

torch = pytest.importorskip("torch")
dist, nn, F = torch.distributed, torch.nn, torch.nn.functional


def reducing(reduce):
    def hook(_, bucket):
        done = torch.futures.Future()
        done.set_result(reduce(bucket.buffer()))
        return done

    return after_init(nn.parallel.DistributedDataParallel, lambda ddp: ddp.register_comm_hook(None, hook))


def summed(x):
    dist.all_reduce(x)
    return x


def halves_swapped(x):
    return x.roll(len(x) // 2)


def undone_on_rank_1(step, optimizer):
    params = [p for group in optimizer.param_groups for p in group["params"]]
    old = [p.detach().clone() for p in params]
    step(optimizer)
    if dist.get_rank() == 1:
        for param, value in zip(params, old, strict=True):
            param.data.copy_(value)


def scattered_backwards(reduce_scatter, output, input, **options):
    return reduce_scatter(output, halves_swapped(input), **options)


def gathered_backwards(all_gather, output, input, **options):
    all_gather(output, input, **options | {"async_op": False})
    output.copy_(halves_swapped(output))


def local_norm(norm, tensors, *options):
    return norm([tensor.to_local() for tensor in tensors], *options)


def every_rank_counts_the_same(cross_entropy, logits, labels, *weights, **options):
    count = (labels != options["ignore_index"]).sum()
    return cross_entropy(logits, labels, *weights, **options) * summed(count.clone()) / (2 * count)


def last_duplicate_wins(embedding, ids, *arguments):
    flat, rows = ids.flatten(), embedding(ids, *arguments)
    repeated_later = (flat[:, None] == flat).triu(1).any(1).view(*ids.shape, 1)
    return torch.where(repeated_later, rows.detach(), rows)


def with_experts_gradients(change):
    """In place of the hook that scales them, which is the only one on a parameter."""

    def register(register_hook, tensor, hook):
        return register_hook(tensor, change if isinstance(tensor, nn.Parameter) else hook)

    return around(torch.Tensor, "register_hook", register)


def averaged_like_replicas(grad):
    mean = grad / 4
    summed(mean.to_local())
    return mean


# By name: the real mode, and what is done to it.
BUGS = {
    "no all-reduce": ("ddp", Patch(reducing(lambda g: g), "adamw/mlp", "gradient", "all-reduce-missing")),
    "sum for mean": ("ddp", Patch(reducing(summed), "adamw/mlp", "gradient", "all-reduce-sums")),
    "divided twice": (
        "zero",
        Patch(reducing(lambda g: summed(g) / 4), "adamw/mlp", "gradient", "all-reduce-divides-twice"),
    ),
    "stale replica": (
        "ddp",
        Patch(around(torch.optim.SGD, "step", undone_on_rank_1), "sgd/momentum", "update", "stale-replica"),
    ),
    "gradient shards swapped": (
        "fsdp",
        Patch(
            around(dist, "reduce_scatter_single", scattered_backwards),
            "operator/linear",
            "gradient",
            "shards-gathered-backwards",
        ),
    ),
    "weight shards swapped": (
        "fsdp",
        Patch(around(dist, "all_gather_single", gathered_backwards), "operator/linear", "forward", None),
    ),
    "clipped by the local norm": (
        "fsdp",
        Patch(
            around(nn.utils.clip_grad, "_get_total_norm", local_norm),
            "clip/norm-sgd",
            "update",
            "clip-by-local-norm",
        ),
    ),
    "mean of means": (
        "ddp",
        Patch(
            around(F, "cross_entropy", every_rank_counts_the_same),
            "loss/ignored-labels",
            "forward",
            "mean-of-rank-means",
        ),
    ),
    "duplicate id lost": (
        "ddp",
        Patch(
            around(F, "embedding", last_duplicate_wins),
            "embedding/repeated-ids",
            "gradient",
            "duplicate-ids-lost",
        ),
    ),
    "experts not averaged": (
        "expert",
        Patch(with_experts_gradients(lambda g: g), "experts/top-2", "gradient", "expert-gradients-summed"),
    ),
    "experts all-reduced": (
        "expert",
        Patch(
            with_experts_gradients(averaged_like_replicas),
            "experts/top-2",
            "gradient",
            "different-experts-averaged",
        ),
    ),
}


def split_nothing(monkeypatch):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    for style in (ColwiseParallel, RowwiseParallel):
        monkeypatch.setattr(style, "_apply", lambda _, module, mesh: module)


def synchronise_on_the_cpu(monkeypatch):
    """A stand-in for SyncBatchNorm's kernels, which exist only for GPUs. The ranks need as many rows."""
    from torch.distributed.nn.functional import all_gather

    def forward(norm, x):
        with torch._C._profiler._RecordFunctionFast("SyncBatchNorm"):
            return nn.modules.batchnorm._BatchNorm.forward(norm, torch.cat(all_gather(x))).chunk(2)[
                dist.get_rank()
            ]

    monkeypatch.setattr(nn.SyncBatchNorm, "forward", forward)
    monkeypatch.setattr(
        nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None
    )


PATCHED = {name: (mode, patch.apply) for name, (mode, patch) in BUGS.items()} | {
    "nothing split": ("tensor", split_nothing),
    "synchronised": ("ddp_sync_bn", synchronise_on_the_cpu),
    "not synchronised": (
        "ddp_sync_bn",
        instead(nn.SyncBatchNorm, "convert_sync_batchnorm", lambda module: module),
    ),
}
planted = pytest.MonkeyPatch()


def build(case, mode, device):
    planted.undo()
    if mode in PATCHED:
        mode, apply = PATCHED[mode]
        apply(planted)
    return TORCH.build(case, mode, device)


ADAPTER = replace(TORCH, build=build, modes=(*TORCH.modes, *(Mode(name, processes=2) for name in PATCHED)))


@pytest.fixture(scope="module")
def engine():
    with Engine(__file__) as engine:
        yield engine


@pytest.mark.parametrize("name", BUGS)
def test_a_distributed_bug_is_caught_at_its_stage(engine, name):
    mode, patch = BUGS[name]
    case = catalogue()[patch.case]
    broken, sound = engine.results(jobs([(case, name), (case, mode)]))
    assert_caught(broken, patch)
    assert sound.status == "pass", sound.summary()


def test_right_numbers_from_layers_that_were_never_split_are_inconclusive(engine):
    (result,) = engine.results(jobs([(catalogue()["adamw/mlp"], "nothing split")]))
    assert result.status == "inconclusive"
    assert "0 of 4 parameters are sharded" in result.message


def run_own(engine, mode, *model, shape, **fields):
    """The result and the record of a case that has no reference."""
    settings = {"loss": spec.MSE(), "optimizer": spec.AdamW(lr=0.01)} | fields
    case = spec.Case(name="own", model=model, data=spec.Data(shape), **settings)
    ((job, record),) = engine.attempts(jobs([(case, mode)]))
    return engine.verdict(job, record, None), record


@pytest.mark.parametrize("hidden", [8, 7], ids=["grouped_mm", "loop"])
def test_a_rank_whose_experts_get_no_token_keeps_in_step(engine, hidden):
    layer = spec.Experts("moe", 8, hidden, experts=2, top_k=1, normalized=False)
    result, record = run_own(engine, "expert", layer, shape=(2, 8), steps=4, clip=spec.ClipNorm(0.1))
    assert result.status == "pass", result.summary()
    assert any("on [0, 0] rows" in step.result.evidence for trace in record for step in trace.steps)


def test_one_expert_is_too_few_to_deal_out(engine):
    result, _ = run_own(engine, "expert", spec.Experts("moe", 8, 8, experts=1, top_k=1), shape=(2, 8))
    assert (result.status, "too few" in result.message) == ("unsupported", True)


def test_a_layer_that_is_shared_out_of_its_pair_is_split_alone(engine):
    first, second = spec.Linear("a", 5, 5), spec.Linear("b", 5, 5)
    model = first, spec.Tanh(), second, spec.Tanh(), spec.Shared((first,))
    result, _ = run_own(engine, "tensor", *model, shape=(3, 5))
    assert result.status == "pass", result.summary()
    assert "0 of 2 linear layers are split by rows" in result.evidence


def test_synchronised_batchnorm_is_held_to_the_statistics_of_the_whole_batch(engine):
    case = catalogue()["accumulate/batchnorm-sgd"]
    synchronised, local = engine.results(jobs([(case, "synchronised"), (case, "not synchronised")]))
    assert (synchronised.status, synchronised.left_out) == ("pass", ()), synchronised.summary()
    assert (local.status, local.stage) == ("fail", "forward")
