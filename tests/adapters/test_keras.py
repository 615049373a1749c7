"""Keras keeps one backend for the life of a process, so these tests go through the command."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from harness import conformance

from conformance import spec
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.spec.inputs import generate

pytestmark = pytest.mark.skipif(not find_spec("keras"), reason="needs keras")

# Each case, with the declarations that it needs.
ON_BOTH = {
    "batchnorm/images": {"biased-running-variance"},
    "accumulate/clipped-sgd": {
        "rate-inside-velocity",
        "sgd-decay-outside-momentum",
        "schedule-counts-micro-batches",
    },
    "scaler/sgd/resumed": {"scale-doubles-and-halves", "rate-inside-velocity"},
}
# Nothing is compiled on PyTorch, so it takes the rest of the translations.
ON_TORCH = {
    "conv/transposed-strided": set(),
    "pool/avg-ceil-1d": set(),
    "batchnorm/frozen": set(),
    "attention/causal-padded": set(),
    "recurrent/gru": set(),
    "loss/class-weights": {"weighted-mean-over-labels"},
    "bf16-weights/adamw": {"bf16-adam-frozen"},
    "adafactor/mlp": {"adafactor-transposed"},
    "bags/weighted-sgd": set(),
    "adagrad/lr-decay": set(),
    "params/tied-sgd": {"sgd-decay-outside-momentum"},
    "params/groups-sgd": {"sgd-decay-outside-momentum"},
    "nadam/decay": {"nadam-momentum-decay-1", "decay-before-step"},
    "graph/vit": set(),
    "graph/two-towers": set(),
    "graph/shared": {"biased-running-variance"},
    "dropout/resumed": {"dropout-seed-not-saved"},
    "muon/full-precision": {"muon-without-gain"},
}

LINEAR = spec.Linear("fc", 7, 3)


def own(name, shape, *model, micro_batches=(), **fields):
    fields = {"loss": spec.MSE(), "optimizer": spec.SGD(lr=0.1), "steps": 2} | fields
    data = spec.Data(shape, micro_batches=micro_batches)
    return spec.Case(name=name, model=model, data=data, seed=1, **fields)


# Outside the catalogue, each with the declarations that it needs.
OWN_CASES = {
    own("clipped-gru", (4, 5, 3), spec.GRU("gru", 3, 7), clip=spec.ClipValue(0.01)): set(),
    own("groupnorm", (3, 4, 7), spec.GroupNorm("norm", 4, groups=2)): set(),
    own("batchnorm", (3, 4, 3, 4, 3), spec.BatchNorm("norm", 4)): {"biased-running-variance"},
    own("grouped", (3, 4, 7), spec.Conv("conv", 4, 4, (3,), groups=2)): set(),
    own("whole-numbers", (8, 7), LINEAR, loss=spec.Huber(1), optimizer=spec.SGD(lr=1, momentum=0)): set(),
    own("no-milestone", (8, 7), LINEAR, schedule=spec.StepDecay(())): set(),
    own(
        "scheduled", (8, 7), LINEAR, optimizer=spec.RMSprop(lr=0.01, momentum=0.8), schedule=spec.Cosine(9)
    ): {"rmsprop-rate-inside-momentum", "rmsprop-eps-inside-root"},
    own(
        "weighted", (8, 7), LINEAR, micro_batches=(3, 5), loss=spec.CrossEntropy(class_weights=(1, 2, 0.5))
    ): {"weighted-mean-over-labels"},
    own("lamb", (8, 7), LINEAR, optimizer=spec.LAMB(lr=0.1), precision="bf16"): {"bf16-lamb-frozen"},
    own(
        "unused-group",
        (8, 7),
        LINEAR,
        spec.Unused(spec.Linear("idle", 2, 2)),
        groups=(spec.Group("idle.*", spec.SGD(lr=0.3)),),
    ): {"group-without-gradients"},
}


@pytest.fixture
def run(sound_run):
    def supported(backend, *options):
        if not find_spec(backend):
            pytest.skip(f"needs {backend}")
        return [
            result for result in sound_run(f"keras_{backend}", *options) if result.status != "unsupported"
        ]

    return supported


def declarations(results):
    return {r.case: {entry.split(":")[0] for entry in r.conventions + r.known_bugs} for r in results}


@pytest.mark.parametrize(("backend", "cases"), [("jax", ON_BOTH), ("torch", ON_BOTH | ON_TORCH)])
def test_a_case_of_each_kind_holds(run, backend, cases):
    assert declarations(run(backend, "-k", " or ".join(cases))) == cases


@pytest.mark.parametrize(("chosen", "name"), [("jax", "keras_jax"), ("torch", "keras_torch")])
def test_the_plain_name_follows_the_environment_and_loads_no_framework(chosen, name):
    script = (
        "import sys; from conformance.adapters.keras import ADAPTER;"
        "print(ADAPTER.name, *sys.modules.keys() & {'keras', 'jax', 'torch'})"
    )
    environment = os.environ | {"KERAS_BACKEND": chosen}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == [
        name
    ]


def test_tensorflow_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    printed = conformance("run", "keras", "-k", "sgd/mlp", "--out", tmp_path)
    assert printed.returncode == 2
    assert "KERAS_BACKEND is tensorflow" in printed.stderr


@pytest.mark.full
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_every_case_holds(run, backend):
    results = run(backend, "--all")
    assert len(results) >= 330
    remedied = [result for result in results if result.mode == "remedied"]
    assert {result.status for result in remedied} == {"pass", "convention"}
    assert not any("remedy" in convention for result in remedied for convention in result.conventions)
    assert any("bf16-adam-frozen" in bug for result in results for bug in result.known_bugs)


@pytest.mark.full
def test_cases_outside_the_catalogue():
    if not find_spec("torch"):
        pytest.skip("needs torch")
    with Engine("keras_torch") as engine:
        results = list(engine.results(Job(case, generate(case), "eager") for case in OWN_CASES))
    assert {result.status for result in results} <= {"pass", "convention", "known"}
    assert declarations(results) == {case.name: needed for case, needed in OWN_CASES.items()}
