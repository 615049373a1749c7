"""The JAX adapter in its default mode: devices, translations, and what it declares."""

import numpy as np
import pytest
from harness import conformance
from msgspec.structs import replace

from conformance import spec
from conformance.cases import catalogue
from conformance.curation.references import float64_twin
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs
from conformance.runner.workers.execute import Job
from conformance.spec.inputs import generate

jax = pytest.importorskip("jax")


@pytest.fixture(scope="module")
def engine():
    with Engine("jax") as started:
        yield started


def run(engine, name, mode="jit", **changes):
    """A changed case gets a fresh seed, since it has no stored reference."""
    case = replace(catalogue()[name], **changes, seed=1) if changes else catalogue()[name]
    (result,) = engine.results(jobs([(case, mode)]))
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
    ((job, attempt),) = engine.attempts([Job(*float64_twin(case, generate(case)), "remedied")])
    assert engine.verdict(job, attempt, None).status == "pass"


FLOAT64 = {"precision": "float64"}
REMEDIES = {
    "norm-one-pass-variance": ("layernorm/large-mean", {}),
    "attention-softmax-in-float32": ("attend/float64", {}),
    "float16-attention-refused": ("attend/float64", {"precision": "fp16-autocast"}),
    "cubic-as-in-pillow": ("resize/cubic", {}),
    "scale-grows-late": ("scaler/sgd/mlp", {}),
    "rmsprop-eps-inside-root": ("rmsprop/eps", {}),
    "rmsprop-rate-inside-momentum": ("rmsprop/momentum", {"schedule": spec.Cosine(9)}),
    "adafactor-small-unfactored": ("adafactor/fresh", {}),
    "decay-without-rate": ("adafactor/decay", {}),
    "multisteps-float32": ("accumulate/uneven-sgd", FLOAT64),
    "schedule-float32": ("sgd/mlp", FLOAT64 | {"schedule": spec.Warmup(7, 0.1)}),
    "adafactor-decay-float32": ("adafactor/mlp", FLOAT64),
}


def test_every_remedy_is_tried(engine):
    declared = engine.declarations
    stated = [c.fault for c in declared.convention if c.remedy] + [b.name for b in declared.bug if b.remedy]
    assert sorted(stated) == sorted(REMEDIES)


@pytest.mark.parametrize("entry", REMEDIES)
def test_the_defaults_differ_and_the_remedy_removes_that(engine, entry):
    name, changes = REMEDIES[entry]
    default, remedied = (run(engine, name, mode, **changes) for mode in ("jit", "remedied"))
    assert default.status in ("convention", "known")
    assert entry in names(default.conventions + default.known_bugs)
    assert remedied.status in ("pass", "convention")
    assert entry not in names(remedied.conventions)


def test_muon_counts_from_zero_and_corrects_its_bias(engine):
    ((job, record),) = engine.attempts(jobs([(catalogue()["muon/full-precision"], "jit")]))
    assert [int(step.state.slots["fc1.weight"]["step"]) for step in record[0].steps] == [1, 2, 3]
    assert names(engine.verdict(job, record, None).conventions) == ["muon-bias-corrected"]


def test_adafactor_factors_a_large_kernel_by_default(engine):
    model, data = (spec.Linear("fc", 129, 128),), spec.Data((3, 129))
    result = run(engine, "adafactor/mlp", model=model, data=data, steps=1)
    assert result.status in ("pass", "convention")
    assert "adafactor-small-unfactored" not in names(result.conventions)


@pytest.mark.parametrize(
    ("activation", "mean"), [(spec.GELU(tanh=True), -4.5), (spec.Tanh(), 5.0), (spec.Sigmoid(), 9.0)]
)
def test_the_bound_knows_that_a_derivative_comes_from_a_rounded_output(engine, activation, mean):
    """Where it saturates, the true derivative is tiny, and that rounding is all of its error."""
    model, data = (activation, spec.Linear("fc", 40, 3)), spec.Data((30, 40), mean=mean, scale=0.5)
    assert run(engine, "sgd/mlp", model=model, data=data, steps=1).status == "pass"


def test_groups_combine_with_frozen_parameters(engine):
    assert run(engine, "params/groups-sgd", frozen=("fc1.weight",)).status == "pass"


def small(engine, *model, shape=(4, 2), mean=0.0, micro_batches=(), **changes):
    """Its status, and the conventions and bugs that showed."""
    data = spec.Data(shape, mean=mean, micro_batches=micro_batches)
    changes = {"model": model, "data": data, "loss": spec.MSE(), "steps": 1} | changes
    result = run(engine, "sgd/mlp", **changes)
    return result.status, *names(result.conventions + result.known_bugs)


FC = spec.Linear("fc", 2, 2)


def test_accumulation_combines_with_frozen_parameters(engine):
    assert small(engine, FC, micro_batches=(2, 2), frozen=("fc.bias",)) == ("pass",)


def test_conventions_of_the_update_hold_after_a_skipped_first_step(engine):
    skipped = {"skip_nonfinite": True, "injections": (spec.Injection(1, "fc.bias"),), "steps": 2}
    fresh = {"optimizer": spec.Adafactor(lr=0.1, eps1=0.1), "start": spec.Start(steps_done=0)}
    found = small(engine, FC, **skipped, **fresh)
    assert found == ("convention", "adafactor-small-unfactored", "adafactor-eps-added")


def test_float32_reaches_the_moments_and_the_average_of_a_float64_case(engine):
    loop = {"optimizer": spec.Adam(lr=0.1), "scaler": spec.LossScaler(), "ema": spec.EMA(0.9)}
    assert small(engine, FC, **loop, **FLOAT64) == ("known", "dynamic-scale-float32")


def test_a_centre_on_the_edge_of_a_cell_shows_float32(engine):
    status, *shown = small(engine, spec.Linear("fc", 2, 32), spec.Resize((41,), "nearest"), shape=(1, 1, 2))
    assert (status, shown[-1]) == ("convention", "nearest-centres-in-float32")


def test_the_fp8_product_overflows_float16(engine):
    found = small(engine, spec.Fp8Linear("fc", 8, 6, history=1), shape=(4, 8), precision="fp16-autocast")
    assert found == ("known", "fp8-product-overflows-float16")


def test_an_average_without_its_padding_is_float32(engine):
    pool = spec.AvgPool((2,), 1, count_padding=False)
    assert small(engine, FC, pool, shape=(2, 2, 2), precision="bf16") == ("known", "avg-pool-widens")


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", "bfloat16"), pytest.param("fp16", "float16", marks=pytest.mark.full)]
)
def test_the_gradient_of_a_bias_stalls_in_16_bits(engine, precision, dtype):
    found = small(
        engine, spec.Conv("conv", 1, 2, (1, 1)), shape=(8, 1, 32, 32), mean=3.0, precision=precision
    )
    assert found == ("known", f"{dtype}-sums-stall")


@pytest.mark.full
def test_a_large_window_stalls_in_bfloat16(engine):
    model = spec.Linear("fc", 2, 32), spec.Sigmoid(), spec.AdaptiveAvgPool((1, 1))
    assert small(engine, *model, shape=(2, 2, 32, 2), precision="bf16") == ("known", "bfloat16-sums-stall")


def test_clipping_overflows_in_float16_alone(engine):
    assert names(run(engine, "fp16-weights/clipped").known_bugs) == ["clip-overflows-float16"]
    assert not run(engine, "clip/steep").known_bugs


def test_adafactor_finds_the_factors_of_a_square_kernel(engine):
    result = run(engine, "linear/square", "remedied", optimizer=spec.Adafactor(lr=0.01, d=100.0))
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
    [
        ("cuda", "finds no cuda device"),
        ("cpu:4", "there is no cpu:4"),
        ("rocm", "finds no rocm device"),
        ("gpu", "name one"),
    ],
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
