"""JAX's modes: each gives the single-device step, shows that it was engaged, and has every device judged."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from conformance import spec
from conformance.adapters.jax import ADAPTER
from conformance.cases import catalogue
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs

pytest.importorskip("jax")

SABOTAGED = str(Path(__file__).with_name("jax_sabotaged.py"))


@pytest.fixture(scope="module")
def engine():
    with Engine("jax") as started:
        yield started


@pytest.fixture(scope="module")
def sabotaged():
    with Engine(SABOTAGED) as started:
        yield started


def run(engine, mode, name):
    ((job, record),) = engine.attempts(jobs([(catalogue()[name], mode)]))
    reference, _ = engine.references.load(job.case, job.inputs)
    return engine.verdict(job, record, reference), record


@pytest.mark.parametrize(
    ("mode", "name", "devices", "evidence"),
    [
        ("jit", "operator/linear", 1, "traced and compiled"),
        ("eager", "operator/linear", 1, "op by op"),
        ("remat", "sgd/mlp", 1, "recomputes: "),
        ("data", "operator/linear-uneven", 2, "2 of 2 inputs are split in the program, 0 in storage"),
        ("fsdp", "operator/linear", 2, "2 of 2 weights are split in the program, 2 in storage"),
        ("tensor", "sgd/mlp", 2, "weights are split in the program"),
        ("shard_map", "operator/linear-uneven", 2, "all-reduce"),
        ("expert", "experts/top-2", 2, "2 of 3 weights are split in the program, 2 in storage"),
        ("chunked_loss", "loss/smoothed-ignored-weighted", 1, "11 tokens in chunks of 4"),
        ("shard-replicated", "operator/linear", 2, "holds every parameter"),
        ("shard-batch-contracted", "operator/embedding", 4, "1 of 1 weights are split in the program"),
        ("shard-output-output", "operator/linear-uneven", 4, "2 of 2 weights are split in the program"),
    ],
)
def test_a_mode_passes_on_every_device_with_evidence(engine, mode, name, devices, evidence):
    result, record = run(engine, mode, name)
    assert result.status == "pass", (result.message, result.failures[:1])
    assert evidence in result.evidence
    assert [trace.steps[0].result.device for trace in record] == [f"cpu:{i}" for i in range(devices)]


@pytest.mark.parametrize(
    ("mode", "shards", "rows"), [("data", [(0, 1), (0, 1)], [5, 5]), ("shard_map", [(0, 2), (1, 2)], [3, 2])]
)
def test_batch_statistics_are_per_device_under_shard_map_alone(engine, mode, shards, rows):
    result, record = run(engine, mode, "batchnorm/images")
    steps = [trace.steps[0] for trace in record]
    first, second = (step.state.buffers["bn.running_mean"] for step in steps)
    assert result.status == "convention"
    assert [step.result.shard for step in steps] == shards
    assert [len(step.result.output) for step in steps] == rows
    assert (first == second).all() == (mode == "data")


@pytest.mark.parametrize(
    ("mode", "name", "reason"),
    [
        ("remat", "sgd/mlp", "layers that the backward pass recomputes: 0"),
        ("tensor", "sgd/mlp", "the compiled program exchanges nothing between devices"),
        ("eager", "operator/linear", "the step was traced and compiled"),
        pytest.param(
            "chunked_loss",
            "loss/ignored-labels",
            "the backward pass recomputes no logits in chunks of 4",
            marks=pytest.mark.full,
        ),
        pytest.param(
            "expert",
            "experts/top-2",
            "the compiled program exchanges nothing between devices",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_mode_that_jax_ignores_is_inconclusive(sabotaged, mode, name, reason):
    result, _ = run(sabotaged, mode, name)
    assert (result.status, result.message) == ("inconclusive", reason)


@pytest.mark.parametrize(("mode", "reason"), [("expert", "experts"), ("chunked_loss", "ends in a Linear")])
def test_a_mode_with_nothing_to_do_is_unsupported(engine, mode, reason):
    (result,) = engine.results(jobs([(catalogue()["graph/add"], mode)]))
    assert (result.status, reason in result.message) == ("unsupported", True)


def own_case(layer, shape):
    model, data = (layer,), spec.Data(shape)
    return spec.Case(name="own", model=model, data=data, loss=spec.MSE(), optimizer=spec.SGD(lr=0.1), seed=1)


@pytest.mark.parametrize(
    "case", [catalogue()["operator/embedding-uneven"], own_case(spec.Embedding("e", 5, 3), (3, 2))]
)
def test_an_uneven_batch_finds_the_partitioner_bug(engine, case):
    (result,) = engine.results(jobs([(case, "shard-batch-contracted")]))
    assert result.status == "known"
    assert result.known_bugs[0].startswith("uneven-scatter-adds-padding")


def test_a_split_image_gets_a_wrong_gradient_from_max_pooling(engine):
    case = own_case(spec.Positions("positions", 2, 4), (2, 2, 4))
    case = replace(case, model=(*case.model, spec.MaxPool((2,), 1)))
    (result,) = engine.results(jobs([(case, "shard-contracted")]))
    assert (result.status, result.stage) == ("known", "gradient")
    assert result.known_bugs[0].startswith("split-max-pool-gradient")


def test_one_example_is_too_few_for_shard_map(engine):
    (result,) = engine.results(jobs([(own_case(spec.Linear("fc", 3, 2), (1, 3)), "shard_map")]))
    assert (result.status, "too few" in result.message) == ("unsupported", True)


def test_a_replica_that_drifts_fails_on_its_own_device(sabotaged):
    result, _ = run(sabotaged, "data", "operator/linear")
    assert (result.status, result.stage) == ("fail", "update")
    assert {failure.rank for failure in result.failures if failure.step == 1} == {1}


@pytest.mark.full
def test_every_mode_is_engaged_and_holds_on_its_sample(sound_run):
    results = sound_run("jax", "--all")
    assert {result.mode for result in results} == {mode.name for mode in ADAPTER.modes}
    assert {result.status for result in results if result.mode != "jit"} == {"pass", "convention", "known"}
