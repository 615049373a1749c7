"""The JAX adapter in its default mode: devices, translations, and what it declares."""

import numpy as np
import pytest
from harness import conformance
from msgspec.structs import replace

from conformance import spec
from conformance.cases import catalogue
from conformance.runner.curate import float64_twin
from conformance.runner.engine import Engine
from conformance.runner.execute import Job
from conformance.runner.plan import jobs
from conformance.spec.inputs import generate

jax = pytest.importorskip("jax")


@pytest.fixture(scope="module")
def engine():
    with Engine("jax") as started:
        yield started


def run(engine, name, **changes):
    """A changed case gets a fresh seed, since it has no stored reference."""
    case = replace(catalogue()[name], **changes, seed=1) if changes else catalogue()[name]
    (result,) = engine.results(jobs([(case, "jit")]))
    return result


def names(declared):
    return [text.partition(":")[0] for text in declared]


@pytest.mark.parametrize(
    ("name", "bug", "first_failure"),
    [
        ("skip/accumulated-sgd", "multisteps-keeps-non-finite", (2, "grad/fc1.weight")),
        ("rprop/fresh", "rprop-one-step-late", (1, "param/fc1.weight")),
    ],
)
def test_general_cases_find_the_known_bugs(engine, name, bug, first_failure):
    result = run(engine, name)
    assert (result.status, names(result.known_bugs)) == ("known", [bug])
    assert first_failure in [(failure.step, failure.tensor) for failure in result.failures]


def test_float64_shows_what_dynamic_scale_rounds_away(engine):
    result = run(engine, "scaler/sgd/mlp", precision="float64")
    assert (result.status, names(result.known_bugs)) == ("known", ["dynamic-scale-float32"])


def test_groups_and_a_schedule_keep_float64(engine):
    case = catalogue()["params/groups-scheduled-sgd"]
    ((job, attempt),) = engine.attempts([Job(*float64_twin(case, generate(case)), "jit")])
    assert engine.verdict(job, attempt, None).status == "pass"


def test_groups_combine_with_frozen_parameters(engine):
    assert run(engine, "params/groups-sgd", frozen=("fc1.weight",)).status == "pass"


def test_adafactor_finds_the_factors_of_a_square_kernel(engine):
    result = run(engine, "linear/square", optimizer=spec.Adafactor(lr=0.01, d=100.0))
    assert (result.status, names(result.conventions)) == ("convention", ["adafactor-shorter-factor"])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("asgd/mlp", "Optax has no ASGD"),
        ("tf32/mlp", "needs an NVIDIA GPU"),
        ("layout/strided-sgd", "strided"),
    ],
)
def test_what_jax_lacks_is_refused_with_a_reason(engine, name, reason):
    result = run(engine, name)
    assert result.status == "unsupported"
    assert reason in result.message


def test_a_layout_reaches_the_device():
    from conformance.adapters.jax import ADAPTER

    case = catalogue()["layout/channels-last-sgd"]
    state = generate(case).state
    trainer = ADAPTER.build(case, "jit", "cpu")
    trainer.set_state(state)
    assert trainer.state.params["conv.weight"].format.layout.major_to_minor == (3, 0, 1, 2)
    np.testing.assert_array_equal(trainer.get_state().params["conv.weight"], state.params["conv.weight"])


def test_tensors_land_on_a_second_device():
    case = catalogue()["sgd/momentum"]
    with Engine("jax", "cpu:1") as second:
        (job, record), (_, refusal) = second.attempts(jobs([(case, "jit"), (case, "data")]))
        assert {step.result.device for step in record[0].steps} == {"cpu:1"}
        assert second.verdict(job, record, None).status == "pass"
        assert "takes 2 devices" in str(refusal)


@pytest.mark.parametrize(
    ("device", "message"),
    [("cuda", "finds no cuda device"), ("cpu:4", "there is no cpu:4"), ("tpu", "runs on cpu and cuda")],
)
def test_a_missing_device_is_bad_input(tmp_path, monkeypatch, device, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = conformance("run", "jax", "--device", device, "-k", "sgd/mlp", "--out", tmp_path)
    assert printed.returncode == 2
    assert message in printed.stderr


@pytest.mark.full
def test_fresh_seeds_compile_nothing_new(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = tmp_path / "train-conformance" / "jax"
    with Engine("jax") as cold:
        run(cold, "adamw/mlp")
        programs = set(cache.iterdir())
        assert run(cold, "adamw/mlp", steps=3).status == "pass"
    assert any("backward" in path.name for path in programs)
    assert set(cache.iterdir()) == programs
