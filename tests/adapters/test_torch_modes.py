"""PyTorch's compiled, checkpointed and distributed modes, on the real framework."""

import pytest
from harness import check_here, conformance

from conformance.adapters.torch import ADAPTER
from conformance.cases import catalogue
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs
from conformance.spec.inputs import generate

torch = pytest.importorskip("torch")

# (mode, case, status, part of the evidence, the bug or the reason). Neighbours share a process group.
EXPECTED = [
    ("checkpointed", "model/gpt-recipe", "pass", "backward ran checkpointed segment"),
    ("checkpointed", "batchnorm/images", "known", "checkpoint-batchnorm-twice"),
    ("checkpointed", "graph/shared", "known", "checkpoint-batchnorm-twice"),
    ("chunked_loss", "graph/add", "unsupported", "ends in a Linear"),
    ("aot_eager", "scaler/sgd/accumulated", "pass", "update ran Torch-Compiled Region"),
    ("compiled", "pool/avg-ceil-1d", "known", "inductor-avg-pool-ceil"),
    ("foreach", "sparse/momentum", "pass", "update ran aten::_foreach_"),
    ("foreach", "sparse/sgd", "unsupported", "to the for-loop"),
    ("ddp_one_rank", "accumulate/batchnorm-adamw", "pass", "1 rank on gloo; backward ran c10d::allreduce_"),
    ("zero_one_rank", "scaler/adam/resumed", "pass", "update ran c10d::broadcast_"),
    ("fsdp_one_rank", "clip/norm-sgd", "pass", "4 of 4 parameters are sharded along the data axis"),
    ("tensor_one_rank", "params/tied-adamw", "pass", "sharded along the tensor axis"),
    ("ddp", "accumulate/batchnorm-adamw", "convention", "2 ranks on gloo; backward ran c10d::allreduce_"),
    ("ddp_own_buffers", "accumulate/batchnorm-adamw", "pass", "backward ran c10d::allreduce_"),
    ("ddp", "params/unused-sgd", "pass", "backward ran c10d::allreduce_"),
    ("zero", "scaler/adam/resumed", "pass", "of 4 parameters"),
    ("zero", "layout/strided-adamw", "known", "gloo-strided-broadcast"),
    ("zero", "sparse/sgd", "unsupported", "only one trains"),
    ("fsdp", "scaler/adamw/clipped", "pass", "4 of 4 parameters are sharded along the data axis"),
    ("fsdp", "resume/buffers", "pass", "reduce_scatter"),
    ("fsdp", "layout/transposed-sgd", "unsupported", "FSDP does not support non-contiguous parameters"),
    ("tensor", "model/gpt-recipe", "pass", "sharded along the tensor axis"),
    ("tensor", "llama/qk-norm", "pass", "2 of 8 linear layers are split by rows"),
    ("tensor", "graph/gate", "pass", "1 of 2 linear layers are split by rows"),
    ("tensor", "conv/plain", "unsupported", "only Linear and Embedding"),
    ("expert", "experts/odd-sizes", "pass", "this rank ran 3 of 5 experts"),
    ("expert", "sgd/mlp", "unsupported", "calls no experts"),
    ("shard-output", "graph/shared", "pass", "input R, weight S(0)"),
    ("shard-contracted", "operator/linear-uneven", "pass", "input S(1), weight S(1), output P(sum)"),
    ("shard-output", "operator/attention", "pass", "input R, weight S(0)"),
    ("shard-output", "operator/attention-uneven", "unsupported", "Cannot unflatten unevenly sharded tensor"),
    ("shard-output", "operator/conv", "known", "dtensor-conv-channels"),
    ("shard-batch", "params/frozen-clipped-sgd", "pass", "input S(0), weight R"),
    ("shard-batch", "recurrent/gru", "unsupported", "calls no Linear"),
    ("data_tensor", "params/tied-adamw", "pass", "sharded along the tensor axis"),
    ("data_tensor", "clip/norm-sgd", "pass", "sharded along the data axis"),
    ("shard-batch-output", "operator/embedding-uneven", "pass", "input S(0)R, weight RS(1)"),
    ("shard-contracted-batch", "operator/embedding", "known", "dtensor-embedding-mask"),
]


def test_each_mode_gives_the_single_device_step_and_its_evidence():
    """One test, so that the groups start once however the tests are spread over processes."""
    with Engine("torch") as engine:
        results = list(engine.results(jobs([(catalogue()[name], mode) for mode, name, *_ in EXPECTED])))
    surprises = [
        f"{result.summary()}\n{result.evidence}"
        for result, (*_, status, words) in zip(results, EXPECTED, strict=True)
        if result.status != status or words not in f"{result.evidence} {result.message} {result.known_bugs}"
    ]
    assert not surprises, "\n\n".join(surprises)


def test_watching_for_collectives_writes_into_no_freed_memory(monkeypatch):
    """With these settings glibc unmaps what is freed, so a late write kills the rank."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "16384")
    monkeypatch.setenv("MALLOC_TOP_PAD_", "0")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    with Engine("torch") as engine:
        for result in engine.results(jobs([(catalogue()["adamw/mlp"], "ddp")] * 20)):
            assert result.status == "pass", result.summary()


@pytest.mark.parametrize(
    ("mode", "target", "idle", "missing"),
    [
        (
            "compiled",
            "torch.compile",
            lambda function, **_: function,
            "forward ran no ## Call CompiledFxGraph",
        ),
        ("aot_eager", "torch.compile", lambda function, **_: function, "backward ran no CompiledFunction"),
        (
            "checkpointed",
            "conformance.adapters.torch.modes.checkpoint",
            lambda function, tensors, **_: function(tensors),
            "backward ran no checkpointed segment",
        ),
    ],
)
def test_a_mode_that_was_not_engaged_is_inconclusive(mode, target, idle, missing, monkeypatch):
    monkeypatch.setattr(target, idle)
    result = check_here("torch", "sgd/mlp", mode)
    assert result.status == "inconclusive"
    assert missing in result.message


def test_an_error_that_is_no_refusal_stays_an_error(monkeypatch):
    def broken(*_):
        raise NotImplementedError("not supported")

    monkeypatch.setattr(torch.nn.Linear, "forward", broken)
    with pytest.raises(NotImplementedError):
        check_here("torch", "sgd/mlp")


@pytest.mark.parametrize(
    "name", ["model/gpt-recipe", "model/convnet", "loss/class-weights", "attention/rotary"]
)
def test_every_tensor_lands_on_the_device_that_was_asked_for(name, monkeypatch):
    """The meta device holds no values, so reading one gives zeros here. Mixing it with the CPU raises."""
    read_from = set()

    def cpu(tensor):
        if tensor.ndim:  # optimizers keep their step counts on the CPU
            read_from.add(tensor.device.type)
        return torch.zeros_like(tensor, device="cpu")

    item = torch.Tensor.item
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    monkeypatch.setattr(torch.Tensor, "item", lambda tensor: 0.0 if tensor.is_meta else item(tensor))
    case = catalogue()[name]
    trainer, inputs = ADAPTER.build(case, "eager", "meta"), generate(case)
    trainer.set_state(inputs.state)
    result = trainer.train_step(inputs.batches[0])
    assert trainer.get_state().slots.keys() == result.grads.keys() == case.trainable().keys()
    assert (result.device, read_from) == ("meta", {"meta"})


@pytest.mark.full
def test_all_modes_hold_and_compilation_is_cached(sound_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    samples = {glob.rstrip("*") for mode in ADAPTER.modes for glob in mode.sample} - {""}
    results = sound_run("torch", "--all", "-k", " or ".join(samples))
    passed = {result.mode for result in results if result.status == "pass"}
    lacking = set() if hasattr(torch.nn.functional, "linear_cross_entropy") else {"chunked_loss"}
    assert passed == {mode.name for mode in ADAPTER.modes} - {"ddp_sync_bn", "for_loop", *lacking}

    def libraries():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/train-conformance/**/*.so")}

    compiled = libraries()
    again = conformance("run", "torch", "--mode", "compiled", "-k", "adamw/mlp", "--out", tmp_path / "again")
    assert again.returncode == 0
    assert compiled
    assert libraries() == compiled
