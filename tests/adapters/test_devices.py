"""Any device that the framework opens, shown on one that is written in Python."""

import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import conformance, conformance_from_scratch

from conformance.adapter import InputError, Unsupported
from conformance.adapters.torch import ADAPTER
from conformance.adapters.torch.collectives import Accelerator, backend_for, refusal
from conformance.cases import catalogue
from conformance.report.folders import read_runs
from conformance.results.case import CaseResult
from conformance.results.finding import Finding
from conformance.runner.engine import Engine
from conformance.runner.known_bugs import read_known_bugs
from conformance.runner.plan import jobs, plan
from conformance.runner.workers.replay import Replay, Replayed, replay
from conformance.runner.wrong_kernels import with_wrong_kernels
from conformance.spec.declarations import matches

torch = pytest.importorskip("torch")

SUPPORT = Path(__file__).parents[1] / "support"
ONE_GPU = Accelerator("cuda", 1, ("nccl", "gloo"))


def surprises(expected):
    """Rows are (mode, case, status, words of the evidence or message, operations that are named)."""
    with Engine(str(SUPPORT / "npu_adapter.py"), "npu") as engine:
        results = list(engine.results(jobs([(catalogue()[name], mode) for mode, name, *_ in expected])))
    return [
        f"{result.summary()}\n{result.evidence}"
        for result, (mode, name, status, words, *blamed) in zip(results, expected, strict=True)
        if (result.mode, result.case, result.status, named(result)) != (mode, name, status, blamed)
        or words not in f"{result.evidence} {result.message} {result.known_bugs} {result.diagnosis}"
    ]


def named(result):
    return [cause.split()[0] for cause in result.diagnosis if cause.startswith("aten.")]


def test_a_right_device_passes_and_a_wrong_kernel_is_named():
    """One test, so that the worker starts once. A passing case follows each replay."""
    expected = [
        ("eager", "params/tied-adamw", "pass", ""),
        ("backward", "layernorm/rows", "fail", "against its replay", "aten.native_layer_norm_backward"),
        ("eager", "layernorm/rows", "pass", ""),
        ("eager", "resume/sgd", "pass", ""),
        ("eager", "scaler/sgd/momentum", "pass", ""),
        ("for_loop", "sgd/mlp", "pass", "ran no aten::_foreach_"),
        ("fused", "layout/strided-sgd", "unsupported", "check_fast_path_restrictions"),
        ("fused", "layout/strided-adamw", "unsupported", "must have same dtype, device, and layout"),
        ("no-float64", "float64/gpt", "unsupported", "npu has no float64"),
        ("no-float64", "scaler/sgd/momentum", "unsupported", "npu has no GradScaler"),
        ("no-float64", "adamw/mlp", "pass", ""),
        ("no-autocast", "bf16-autocast/mlp", "unsupported", "npu has no autocast to bfloat16"),
        ("no-scaler", "scaler/sgd/momentum", "unsupported", "npu has no GradScaler"),
    ]
    assert not (found := surprises(expected)), "\n\n".join(found)


@pytest.mark.full
def test_each_kind_of_wrong_kernel_is_named_and_no_other():
    expected = [
        ("forward", "activation/gelu", "fail", "gelu(float32[8, 19])", "aten.gelu"),
        ("optimizer", "adamw/mlp", "fail", "", "aten._foreach_lerp_"),
        ("fused-slot", "adamw/mlp", "fail", "", "aten._fused_adamw_"),
        ("strided", "adamw/mlp", "fail", "", "aten.mm"),
        ("slight", "adamw/mlp", "fail", "off by 0.001", "aten._log_softmax_backward_data"),
        ("statistics", "batchnorm/rows", "fail", "biased-running-variance", "aten.native_batch_norm"),
        ("two", "adamw/mlp", "fail", "", "aten._foreach_lerp_", "aten._log_softmax_backward_data"),
        ("bystander", "adamw/mlp", "fail", "", "aten._foreach_lerp_"),
        ("wrong-rate", "adamw/mlp", "fail", "lr is 0.5"),
    ]
    assert not (found := surprises(expected)), "\n\n".join(found)


@pytest.mark.full
def test_the_bystander_does_differ_from_its_replay():
    (job,) = jobs([(catalogue()["adamw/mlp"], "bystander")])
    with Engine(str(SUPPORT / "npu_adapter.py"), "npu") as engine:
        wrong = engine._replay(Replay(job, frozenset())).wrong
    assert {each.cause for each in wrong} == {"aten._foreach_lerp_", "aten._foreach_sqrt"}


@pytest.mark.full
def test_one_rank_takes_the_devices_own_backend_and_two_share_it_over_gloo():
    expected = [
        ("ddp_one_rank", "adamw/mlp", "pass", "1 rank on npuccl; backward ran c10d::allreduce_"),
        ("zero_one_rank", "adamw/mlp", "pass", "1 rank on npuccl"),
        ("fsdp_one_rank", "adamw/mlp", "pass", "1 rank on npuccl"),
        ("tensor_one_rank", "adamw/mlp", "pass", "1 rank on npuccl"),
        ("ddp", "adamw/mlp", "pass", "2 ranks on gloo"),
        ("zero", "adamw/mlp", "pass", "2 ranks on gloo"),
        ("fsdp", "clip/norm-sgd", "pass", "2 ranks on gloo"),
        ("fsdp", "muon/mlp", "unsupported", "gathers DTensors"),
        ("tensor", "adamw/mlp", "unsupported", "cannot gather a DTensor"),
        ("ddp_backward", "layernorm/rows", "fail", "2 ranks on gloo", "aten.native_layer_norm_backward"),
    ]
    assert not (found := surprises(expected)), "\n\n".join(found)


@pytest.mark.full
def test_the_whole_catalogue_passes_on_a_device_that_a_package_registers(tmp_path, monkeypatch):
    (tmp_path / "vendor.py").write_text("def load():\n    import python_device\n")
    (info := tmp_path / "vendor-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nvendor = vendor:load\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{SUPPORT}")
    done = conformance_from_scratch("run", "torch", "--device", "npu", "--out", tmp_path / "results")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    (run,) = read_runs([tmp_path / "results" / "torch-npu"])
    assert run.run.hardware == "Python over the CPU"
    assert not [result.case for result in run.results if result.stale]
    refused = [result.message for result in run.results if result.status == "unsupported"]
    assert not [words for words in refused if not any(x in words for x in ("torch.optim", "TF32", "Sparse"))]


@pytest.mark.full
def test_no_right_kernel_is_even_suspected():
    suspects, replayed = [], 0
    for job in jobs([(case, "eager") for case in catalogue().values()]):
        try:
            wrong = replay(ADAPTER, "cpu", job.first_steps(2), frozenset()).wrong
        except Unsupported:
            continue
        suspects += [(job.case.name, each) for each in wrong]
        replayed += 1
    assert replayed > 300
    assert not suspects


@pytest.mark.parametrize(
    ("suspects", "guilty", "blamed"),
    [("ab", "a", "a"), ("ab", "ab", "ab"), ("a", "c", ""), ("a", "ac", ""), ("a", "", ""), ("", "a", "")],
)
def test_a_suspect_is_named_only_if_the_failure_goes_with_it(suspects, guilty, blamed):
    wrong = [Finding(stage="forward", tensor=x, ok=False, cause=f"aten.{x}") for x in suspects]
    result = with_wrong_kernels(
        CaseResult(case="c", backend="torch", device="npu", mode="eager", status="fail"),
        lambda mended: Replayed(mended, wrong),  # what was mended stands in for the record
        lambda mended: not {f"aten.{x}" for x in guilty} <= mended,
    )
    assert named(result) == [f"aten.{x}" for x in blamed]


def test_a_passing_case_is_not_replayed(monkeypatch):
    monkeypatch.setattr(Engine, "_replay", lambda *_: pytest.fail("replayed"))
    (job,) = jobs([(catalogue()["sgd/mlp"], "eager")])
    record = replay(ADAPTER, "cpu", job, frozenset()).record
    assert Engine("torch").diagnosed(job, record, None).status == "pass"


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("xpu:99", "xpu devices, so there is no xpu:99"),
        ("mps:99", "mps devices, so there is no mps:99"),
        ("mlu", "needs its package installed"),
        ("meta", "has no device meta"),
        ("rocm", "calls AMD's GPUs cuda"),
        ("cpu:0", "write cpu"),
    ],
)
def test_a_missing_device_is_bad_input(device, words):
    with pytest.raises(InputError, match=words):
        ADAPTER.open_device(device)


def test_a_missing_device_runs_nothing(tmp_path):
    done = conformance("run", "torch", "--device", "npu", "-k", "sgd/mlp", "--out", tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "torch has no device npu" in done.stderr


@pytest.mark.parametrize(("hip", "words"), [(None, "GPU 1, driver"), ("7.0", "GPU 1, ROCm 7.0")])
def test_opening_a_gpu_changes_no_setting(hip, words, monkeypatch):
    gpus = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2, get_device_name="GPU {}".format)
    monkeypatch.setattr(torch, "get_device_module", lambda _: gpus)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert ADAPTER.open_device("cuda:1").startswith(words)
    assert not torch.are_deterministic_algorithms_enabled()


def test_fused_adagrad_that_torch_keeps_from_a_device_is_unsupported(monkeypatch):
    """Older releases strike cuda from this list for Adagrad."""
    monkeypatch.setattr(
        sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["cuda"]
    )
    (job,) = jobs([(catalogue()["adagrad/mlp"], "fused")])
    with pytest.raises(Unsupported, match=r"torch refuses: `fused=True` requires .* and cpu"):
        ADAPTER.build(job.case, job.mode, "cpu").train_step(job.inputs.batches[0])


@pytest.mark.parametrize(
    ("accelerator", "ranks", "mode", "device", "backend", "reason"),
    [
        (ONE_GPU, 1, "tensor", "cuda", "nccl", None),
        (ONE_GPU, 2, "ddp", "cuda", "gloo", None),
        (ONE_GPU, 2, "fsdp", "cuda:0", "gloo", None),
        (ONE_GPU, 2, "tensor", "cuda", "gloo", "cannot gather a DTensor"),
        (ONE_GPU._replace(devices=2), 1, "ddp", "cuda:1", "nccl", None),
        (ONE_GPU._replace(devices=2), 2, "tensor", "cuda", "nccl", None),
        (ONE_GPU._replace(devices=2), 2, "ddp", "cuda:1", "nccl", "must be cuda, not cuda:1"),
        (ONE_GPU._replace(devices=2), 4, "data_tensor", "cuda", "gloo", "4 ranks on 2 cuda devices"),
        (Accelerator("xpu", 2, ("xccl",)), 2, "fsdp", "xpu", "xccl", None),
        (Accelerator("xpu", 1, ("xccl",)), 2, "ddp", "xpu", None, "xccl needs a device for each of 2"),
        (Accelerator("mps", 1, ()), 1, "ddp", "mps", None, "no backend for mps"),
    ],
)
def test_the_choice_of_backend(accelerator, ranks, mode, device, backend, reason):
    found = refusal(accelerator, ranks, mode, device)
    assert backend_for(accelerator, ranks) == backend
    assert reason in found if reason else found is None


def test_what_one_gpu_runs_of_the_modes_with_several_ranks():
    ranks = {mode.name: mode.processes for mode in ADAPTER.modes}
    planned = plan(ADAPTER, "cuda", list(catalogue().values()), every_mode=True)
    run = Counter(m for _, m in planned if ranks[m] > 1 and not refusal(ONE_GPU, ranks[m], m, "cuda"))
    assert run.keys() == {"ddp", "ddp_own_buffers", "ddp_sync_bn", "zero", "fsdp"}


def test_a_mode_can_be_for_every_device_but_one():
    cases = [catalogue()["sgd/mlp"]]
    assert plan(ADAPTER, "mlu:1", cases, ["for_loop"]) == [(cases[0], "for_loop")]
    with pytest.raises(InputError, match="needs another device, not cpu"):
        plan(ADAPTER, "cpu", cases, ["for_loop"])
    assert [x for x in ("cpu", "cuda", "mps") if matches(x, ("c*", "!cpu"))] == ["cuda"]
    assert not matches("cpu", ())


@pytest.mark.parametrize(
    ("glob", "warns"), [("mps", False), ("!cpu", False), ("ours", False), ("!zzz", True)]
)
def test_a_known_bug_may_name_any_device(glob, warns, tmp_path):
    entry = f'[[bug]]\nname = "b"\nsummary = "s"\nerror = "ours"\ndevices = ["{glob}"]\n'
    (tmp_path / "bugs.toml").write_text(entry)
    _, warnings = read_known_bugs(tmp_path / "bugs.toml", ADAPTER, catalogue(), "ours:1")
    assert bool(warnings) == warns


def test_a_jax_platform_without_float64(monkeypatch):
    jax = pytest.importorskip("jax")
    from conformance.adapters.jax import ADAPTER as JAX
    from conformance.adapters.jax.device import _refusal_of_float64

    def narrow(x, device, put=jax.device_put):
        if x.dtype == "float64":
            raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: f64")
        return put(x, device)

    monkeypatch.setattr(jax, "device_put", narrow)
    monkeypatch.setattr(
        "conformance.adapters.jax.device._refusal_of_float64", _refusal_of_float64.__wrapped__
    )
    with pytest.raises(Unsupported, match="cpu has no float64: UNIMPLEMENTED: f64"):
        JAX.build(catalogue()["float64/gpt"], "jit", "cpu")
