"""MegEngine's published one-step records of MnistNet, on MNIST images. They are not in this repository."""

from pathlib import Path

import numpy as np
import pytest
from harness import judged

from conformance.cases.nets import MNISTNET
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.spec import SGD, State, StepResult
from conformance.spec.batch import make_batch
from conformance.spec.inputs import Inputs
from conformance.spec.record import Step, Trace
from conformance.tensors.formats.pickles import unpickle

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "megengine-mnist"
ON_GPU, ON_CPU = "mnist_model_with_test.mge", "mnist_model_with_test_cpu.mge"
UPSTREAM_TOLERANCE = 5e-5
CASE = MNISTNET.case("published/mnistnet", optimizer=SGD(lr=1.0), steps=1)

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/data/megengine-mnist is absent")


def read(name):
    """The inputs, the loss and the state after the step."""
    with (FOLDER / name).open("rb") as file:
        published = unpickle(file, {})

    def state(key):
        # MegEngine keeps vectors as (1, C, 1, 1).
        arrays = {
            name: np.array(x).squeeze() if "conv" not in name or "bias" in name else np.array(x)
            for name, x in published[key].items()
        }
        buffers = {name: x for name, x in arrays.items() if "running" in name}
        return State({name: x for name, x in arrays.items() if name not in buffers}, buffers)

    assert published["sgd_lr"] == CASE.optimizer.lr
    start = state("net_init")
    start.buffers.update({f"{bn}.num_batches_tracked": np.array(0) for bn in ("bn0", "bn1")})
    arrays = {
        "input": np.array(published["data"], np.float32),
        "target": np.array(published["label"], np.int64),
    }
    return (
        Inputs(start, (make_batch(CASE.loss, [arrays]),)),
        float(np.ravel(published["loss"])[0]),
        state("net_updated"),
    )


def unbiased(after, before):
    """Flax tracks the biased variance, which alone puts one of these 5.03e-5 from the record."""
    counts = {"bn0.running_var": 50 * 24 * 24, "bn1.running_var": 50 * 8 * 8}
    return {name: after[name] + (after[name] - 0.9 * before[name]) / (n - 1) for name, n in counts.items()}


@pytest.mark.parametrize("name", [ON_GPU, ON_CPU])
def test_the_published_record_passes_the_judge(name):
    inputs, loss, after = read(name)
    # It holds no output and no gradients, so its update is judged end to end.
    result = StepResult(
        loss=loss,
        output=np.float32([]),
        input_grads={},
        grads={},
        hidden_grads=tuple(after.params),
        device="cpu",
    )
    findings = judged(CASE, inputs, (Trace(inputs.state, (Step(result, after),)),)).findings
    assert [finding.tensor for finding in findings if not finding.ok] == ["output", "input_grad/input"]
    print(f"{name}: worst score {max(finding.score for finding in findings if finding.ok)}")


@pytest.mark.parametrize("backend", ["torch", "jax", pytest.param("megengine", marks=pytest.mark.megengine)])
def test_the_framework_reproduces_the_gpu_record_and_passes_the_judge(backend):
    pytest.importorskip(backend)
    inputs, loss, after = read(ON_GPU)
    with Engine(backend) as engine:
        ((job, record),) = engine.attempts([Job(CASE, inputs, engine.adapter.modes[0].name)])
        result = engine.verdict(job, record, None)
    assert result.status in ("pass", "convention"), result
    (step,) = record[0].steps
    found = step.state.params | step.state.buffers
    if any(name.startswith("biased-running-variance") for name in result.conventions):
        found |= unbiased(found, inputs.state.buffers)
    distances = [np.abs(found[name] - x).max() for name, x in (after.params | after.buffers).items()]
    distance = max(abs(step.result.loss - loss), *distances)
    worst = max(finding.score for finding in result.stages.values())
    print(f"{backend}: {distance:.2g} from the record, worst score {worst}")
    assert distance < UPSTREAM_TOLERANCE
