"""Real TorchRec on two ranks: sound, and with bugs planted under the unchanged adapter.

The workers load this file as their adapter. Each bug is a mode of it, so that one pair of ranks serves all.
"""

import re
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import msgspec
import numpy as np
import pytest
from patching import around, instead

from conformance import spec
from conformance.adapters.torchrec import ADAPTER as TORCHREC
from conformance.cases import catalogue
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs
from conformance.spec.inputs import generate

pytestmark = [
    pytest.mark.torchrec,
    pytest.mark.full,
    pytest.mark.skipif(not find_spec("torchrec"), reason="TorchRec is not installed"),
]

SHARDINGS = ("table_wise", "row_wise", "column_wise")


def around_the_kernel(wrapper):
    kernels = import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    return around(kernels.SplitTableBatchedEmbeddingBagsCodegen, "forward", wrapper)


def idle_row_nudged(lookup, kernel, indices, **arguments):
    """One element of one row that no rank looked up moves by one bit."""
    weight = kernel.split_embedding_weights()[0].detach().numpy()
    idle = max(set(range(len(weight))) - set(indices.tolist()), default=None)
    if idle is not None:
        weight[idle, 0] = np.nextafter(weight[idle, 0], np.float32(np.inf))
    return lookup(kernel, indices=indices, **arguments)


def last_duplicate_wins(lookup, kernel, indices, per_sample_weights, **arguments):
    """The kernel's backward reads the weights again, and finds zero for an id that comes up later too."""
    pooled = lookup(kernel, indices=indices, per_sample_weights=per_sample_weights, **arguments)
    per_sample_weights.data[(indices[:, None] == indices).triu(1).any(1)] = 0
    return pooled


def placed_table_wise():
    plans = import_module("torchrec.distributed.sharding_plan")
    adapter = import_module("conformance.adapters.torchrec.sharding")
    return instead(adapter, "row_wise", lambda: plans.table_wise(rank=0))


# By name: the real mode, and a function that gives the patch. Only workers call it, and import TorchRec.
BUGS = {
    "idle row nudged": ("row_wise", lambda: around_the_kernel(idle_row_nudged)),
    "duplicate id lost": ("table_wise", lambda: around_the_kernel(last_duplicate_wins)),
    "tables get the sum over ranks": (
        "column_wise",
        lambda: instead(import_module("torchrec.distributed.comm_ops"), "GRADIENT_DIVISION", False),
    ),
    "not split": ("row_wise", placed_table_wise),
    "not compiled": (
        "table_wise_compiled",
        lambda: instead(import_module("torch"), "compile", lambda function, **_: function),
    ),
}

planted = pytest.MonkeyPatch()


def build(case, mode, device):
    planted.undo()
    if mode in BUGS:
        mode, patch = BUGS[mode]
        patch()(planted)
    return TORCHREC.build(case, mode, device)


ADAPTER = replace(
    TORCHREC, build=build, modes=(*TORCHREC.modes, *(replace(TORCHREC.modes[0], name=name) for name in BUGS))
)


@pytest.fixture(scope="module")
def run():
    with Engine(__file__) as engine:

        def run(name, mode, **changes):
            # A changed case has no stored reference, and a fresh seed needs none.
            case = msgspec.structs.replace(catalogue()[name], **changes, seed=1)
            (result,) = engine.results(jobs([(case, mode)]))
            return result

        yield run


def mode_for(sharding, *, unequal):
    return "remedied" if unequal and sharding == "row_wise" else sharding


def outcome(result):
    """The status, with what would explain another."""
    return result.status if result.status == "pass" else (result.status, result.message, result.failures[:2])


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("bags", ["sum", "mean", "weighted", "variable-batch"])
def test_both_fused_optimizers_give_the_unsharded_step(run, bags, sharding):
    adagrad = "half-row-adagrad" if sharding == "column_wise" else "rowwise-adagrad"
    mode = mode_for(sharding, unequal=bags == "variable-batch")
    assert [outcome(run(f"bags/{bags}-{name}", mode)) for name in ("sgd", adagrad)] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("name", "mode", "bug"),
    [
        ("bags/variable-batch-sgd", "row_wise", "row-wise-unequal-batches"),
        ("bags/sum-sgd", "all_compiled", "lookup-not-traceable"),
    ],
)
def test_the_defaults_meet_a_known_bug(run, name, mode, bug):
    result = run(name, mode)
    assert (result.status, [each.partition(":")[0] for each in result.known_bugs]) == ("known", [bug])


@pytest.mark.parametrize(
    ("sharding", "shards"),
    [
        ("table_wise", "users lies as 37×8 on rank 0; items lies as 11×16 on rank 1"),
        ("row_wise", "users lies as 19×8 on rank 0 and 18×8 on rank 1"),
        ("column_wise", "users lies as 37×4 on rank 0 and 37×4 on rank 1"),
    ],
)
def test_a_compiled_mode_shows_its_shards_and_its_graphs(run, sharding, shards):
    varies = sharding != "row_wise"
    result = run("bags/variable-batch-sgd" if varies else "bags/sum-sgd", f"{sharding}_compiled")
    assert outcome(result) == "pass"
    assert shards in result.evidence
    assert bool(re.search(r"batch sizes per feature: users \d, items \d", result.evidence)) == varies
    assert re.search("forward ran .*CompiledFxGraph.*backward ran .*CompiledFxGraph", result.evidence)


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_mixed_tables_an_odd_batch_and_a_tower_with_state(run, sharding):
    tables = spec.Table("a", 9, 8, "weighted"), spec.Table("b.c", 5, 16, "mean"), spec.Table("d", 13, 8)
    model = spec.EmbeddingBags(tables), spec.BatchNorm("tower1", 37), spec.Linear("tower2", 37, 1)
    groups = (spec.Group("tower*", spec.SGD(lr=0.1, momentum=0.9)),)
    mode = mode_for(sharding, unequal=True)
    assert outcome(run("bags/sum-sgd", mode, model=model, data=spec.Data((13, 5)), groups=groups)) == "pass"


def test_batch_sizes_differ_between_features_and_between_steps():
    from conformance.adapters.torchrec.features import jagged

    case = catalogue()["bags/variable-batch-sgd"]
    (tables,) = (layer.tables for layer in case.model if isinstance(layer, spec.EmbeddingBags))
    for rank in range(2):
        batches = [batch.shard(case.loss, rank, 2).micro_batches[0] for batch in generate(case).batches]
        users, items = zip(*(jagged(tables, batch.arrays).stride_per_key() for batch in batches), strict=True)
        assert users != items
        assert min(len(set(users)), len(set(items))) > 1


def test_one_bit_in_a_row_that_was_not_looked_up_fails(run):
    result = run("bags/sum-sgd", "idle row nudged")
    assert result.status == "fail"
    assert any(
        (f.stage, f.tensor) == ("update", "param/users.weight") and f.message.endswith("exactly")
        for f in result.failures
    )


def test_a_lost_duplicate_id_fails_in_the_update_of_the_tables_alone(run):
    result = run("bags/weighted-sgd", "duplicate id lost")
    assert (result.status, result.stage) == ("fail", "update")
    assert {f.tensor for f in result.failures} == {"param/users.weight", "param/items.weight"}


def test_table_gradients_that_are_summed_over_ranks_fail(run):
    result = run("bags/sum-sgd", "tables get the sum over ranks")
    assert (result.status, result.stage) == ("fail", "update")
    assert {f.tensor for f in result.failures} == {"param/users.weight", "param/items.weight"}


@pytest.mark.parametrize(
    ("bug", "reason"),
    [("not split", "37×8 on rank 0, which is not row_wise"), ("not compiled", "forward ran no ")],
)
def test_right_numbers_from_a_mode_that_was_not_engaged_are_inconclusive(run, bug, reason):
    result = run("bags/sum-sgd", bug)
    assert result.status == "inconclusive"
    assert reason in result.message


@pytest.mark.parametrize(
    ("name", "mode", "changes", "reason"),
    [
        ("adamw/mlp", "table_wise", {}, "no embedding bags"),
        ("bags/sum-adamw", "table_wise", {}, "no fused AdamW"),
        ("bags/sum-rowwise-adagrad", "column_wise", {}, "2 in this mode, and the case has 1"),
        ("bags/sum-half-row-adagrad", "row_wise", {}, "1 in this mode, and the case has 2"),
        ("bags/sum-sgd", "row_wise", {"clip": spec.ClipNorm(1.0)}, "no chance to clip"),
        ("bags/sum-sgd", "row_wise", {"optimizer": spec.SGD(lr=0.1, momentum=0.9)}, "only plain SGD"),
    ],
)
def test_a_refusal_says_why(run, name, mode, changes, reason):
    result = run(name, mode, **changes)
    assert result.status == "unsupported"
    assert reason in result.message
