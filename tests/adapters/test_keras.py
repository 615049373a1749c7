"""Keras keeps one backend for the life of a process, so these tests go through the command."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from harness import conformance

pytestmark = pytest.mark.skipif(not find_spec("keras"), reason="needs keras")

# Each case, with the conventions that it needs.
ON_BOTH = {
    "batchnorm/images": {"biased-running-variance"},
    "accumulate/clipped-sgd": {"rate-inside-velocity", "sgd-decay-outside-momentum"},
    "scaler/sgd/resumed": {"scale-doubles-and-halves", "rate-inside-velocity"},
}
# Nothing is compiled on PyTorch, so it takes the rest of the translations.
ON_TORCH = {
    "conv/transposed-strided": set(),
    "pool/avg-ceil-1d": set(),
    "batchnorm/frozen": set(),
    "attention/causal-padded": set(),
    "recurrent/gru": set(),
    "loss/class-weights": set(),
    "bags/weighted-sgd": set(),
    "adagrad/lr-decay": set(),
    "params/tied-sgd": {"sgd-decay-outside-momentum"},
    "params/groups-sgd": {"sgd-decay-outside-momentum"},
    "nadam/decay": {"nadam-momentum-decay-1", "decay-before-step"},
    "muon/full-precision": {"muon-without-gain"},
}

# Combinations that the catalogue lacks, and that the adapter takes special care of.
OWN_CASES = """
from conformance import spec

def case(name, layer, shape, **fields):
    return spec.Case(name=name, model=(layer,), data=spec.Data(shape), loss=spec.MSE(), **fields)

CASES = [
    case(
        "clipped-gru", spec.GRU("gru", 3, 7), (4, 5, 3),
        optimizer=spec.SGD(lr=0.1), clip=spec.ClipNorm(0.01),
    ),
    case(
        "scheduled-rmsprop", spec.Linear("fc", 7, 19), (8, 7),
        optimizer=spec.RMSprop(lr=0.01, momentum=0.8), schedule=spec.Cosine(9),
    ),
]
"""


@pytest.fixture
def run(sound_run):
    def supported(backend, *options):
        if not find_spec(backend):
            pytest.skip(f"needs {backend}")
        return [
            result for result in sound_run(f"keras_{backend}", *options) if result.status != "unsupported"
        ]

    return supported


def conventions(results):
    return {result.case: {entry.split(":")[0] for entry in result.conventions} for result in results}


@pytest.mark.parametrize(("backend", "cases"), [("jax", ON_BOTH), ("torch", ON_BOTH | ON_TORCH)])
def test_a_case_of_each_kind_holds(run, backend, cases):
    assert conventions(run(backend, "-k", " or ".join(cases))) == cases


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
    results = run(backend)
    assert len(results) >= 330
    assert any("bf16-adam-frozen" in bug for result in results for bug in result.known_bugs)


@pytest.mark.full
def test_combinations_outside_the_catalogue(run, tmp_path):
    cases = tmp_path / "cases.py"
    cases.write_text(OWN_CASES, "utf-8")
    assert conformance("references", "update", "--cases", cases).returncode == 0
    found = conventions(run("torch", "--cases", cases))
    assert found["clipped-gru"] <= {"clip-without-eps"}
    assert "rmsprop-rate-inside-momentum" in found["scheduled-rmsprop"]
