"""The MegEngine adapter's translations, devices and refusals, in its default mode."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import check_here, conformance
from msgspec.structs import replace

from conformance.adapter import InputError, Unsupported
from conformance.adapters.megengine import ADAPTER
from conformance.cases import catalogue
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs
from conformance.spec import SGD, Group

pytestmark = pytest.mark.megengine


@pytest.fixture(autouse=True)
def megengine():
    return pytest.importorskip("megengine")


def run(*names, device="cpu"):
    with Engine("megengine", device) as engine:
        return list(engine.results(jobs([(catalogue()[name], "eager") for name in names])))


def names(declared):
    return [entry.partition(":")[0] for entry in declared]


@pytest.mark.parametrize(
    "name",
    [
        "conv/grouped",  # its weight has five axes
        "conv/same-strided",
        "batchnorm/settings",  # its momentum weights the other statistic
        "pool/avg-padded",  # by default it leaves the padding out
        "attention/causal-padded",  # its weights are one flat tensor
        "loss/smoothed-ignored",
        "bags/mean-sgd",
        "params/groups-adamw",
        "resume/schedule",
        "scaler/adam/resumed",
        "scaler/sgd/fp16-autocast",
        "fp16-autocast/convnet",  # its pooling has no padding, so it is in the default mode
        "skip/accumulated-sgd",
    ],
)
def test_translation(name):
    result = check_here("megengine", name)
    assert result.status == "pass", result.failures[:1]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("adagrad/eps", "adagrad-eps-inside-root"),
        ("pool/adaptive", "adaptive-pool-fixed-window"),
        ("kink/leaky-relu", "leaky-relu-slope-one-at-zero"),
        ("kink/max-pool", "max-pool-ties-all"),
    ],
)
def test_convention(name, fault):
    result = check_here("megengine", name)
    assert (result.status, names(result.conventions)) == ("convention", [fault])


def test_general_cases_find_the_bugs():
    results = run("recurrent/lstm", "lamb/mlp")
    assert [result.status for result in results] == ["known"] * 2
    found = [names(result.known_bugs) for result in results]
    assert found == [["lstm-backward"], ["lamb-constructor"]]


def test_a_worker_whose_heap_may_be_corrupt_is_replaced():
    planned = [(catalogue()[name], "eager") for name in ("sgd/mlp", "recurrent/lstm")]
    with Engine("megengine") as engine:
        kept = [bool(list(engine.attempts(jobs([each]))) and engine._workers) for each in planned]
    assert kept == [True, False]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("rmsprop/mlp", "has no RMSprop"),
        ("adam/amsgrad", "Adam has no amsgrad"),
        ("recurrent/gru", "no GRU"),
        ("float64/mlp", "no float64"),
    ],
)
def test_refusal_says_what_is_lacking(name, reason):
    with pytest.raises(Unsupported, match=reason):
        ADAPTER.build(catalogue()[name], "eager", "cpu")


def test_nesterov_in_one_group_is_refused_not_ignored():
    groups = (Group("*.bias", SGD(lr=0.1, momentum=0.9)),)
    with pytest.raises(Unsupported, match="one `nesterov` for all groups"):
        ADAPTER.build(replace(catalogue()["sgd/nesterov"], groups=groups), "eager", "cpu")


def test_tensors_land_on_a_second_cpu_device(megengine):
    if megengine.get_device_count("cpu") < 2:
        pytest.skip("MegEngine has one CPU device per core")
    with Engine("megengine", "cpu:1") as engine:
        ((job, record),) = engine.attempts(jobs([(catalogue()["resume/buffers"], "eager")]))
        assert {step.result.device for step in record[0].steps} == {"cpu:1"}
        assert engine.verdict(job, record, None).status == "pass"


def test_a_missing_gpu_is_bad_input_and_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    printed = conformance("run", "megengine", "--device", "cuda", "-k", "sgd/mlp", "--out", tmp_path)
    assert printed.returncode == 2
    assert "0 CUDA devices" in printed.stderr
    assert "pass" not in printed.stdout


@pytest.mark.full
def test_a_kernels_error_is_named_when_a_later_operation_trips_over_its_output():
    script = """if True:
        import megengine.functional as F, megengine.module as M
        from conformance.adapters.megengine.device import naming_the_cause
        with naming_the_cause():
            spoiled = M.BatchNorm2d(3)(F.ones((2, 5, 4, 4)))
            for _ in range(10**6):  # until the kernel has failed
                spoiled + 1
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "inconsistent channel size" in done.stderr
    assert "previous error" not in done.stderr


def test_an_unknown_device_is_bad_input():
    with pytest.raises(InputError, match="cpu and cuda"):
        ADAPTER.open_device("tpu")


def test_opening_a_gpu_turns_tf32_off_and_names_it(megengine, monkeypatch):
    chosen = []
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setattr(megengine, "get_device_count", {"gpu": 2}.get)
    monkeypatch.setattr(megengine, "set_default_device", chosen.append)
    monkeypatch.setattr(
        megengine.device, "get_cuda_device_property", lambda i: SimpleNamespace(name=f"GPU {i}")
    )
    assert ADAPTER.open_device("cuda:1").startswith("GPU 1, driver ")
    assert chosen == ["gpu1"]
    assert not megengine.config.deterministic_kernel
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
