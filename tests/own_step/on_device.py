"""A user's own step with dropout on the Python device, which gets a generator of its own here.

`test_on_device.py` runs this with pytest in a process of its own, as a device is registered for good.
"""

import pytest
import python_device
import torch
from own_steps import Applying, classified, mlp, nn, training
from verdicts import assert_right, assert_wrong

from conformance import compare, record, verify_resume
from conformance.frameworks.torch import devices
from conformance.steps.golden.fixture import Golden

DEVICE, MODULE, GENERATOR = python_device.DEVICE, python_device.MODULE, torch.Generator()


def drawing(op, *args, **kwargs):
    with torch.random.fork_rng([], device_type="cpu"):
        torch.set_rng_state(GENERATOR.get_state())
        result = op(*args, **kwargs)
        GENERATOR.set_state(torch.get_rng_state())
    return result


python_device.KERNELS.update(dict.fromkeys(("bernoulli_", "native_dropout", "normal_", "uniform_"), drawing))
MODULE.manual_seed_all = GENERATOR.manual_seed
MODULE.get_rng_state = lambda device=0: GENERATOR.get_state()
MODULE.set_rng_state = lambda state, device=0: GENERATOR.set_state(state)


@pytest.fixture(autouse=True, params=["with float64", "without"])
def float64(request, monkeypatch):
    monkeypatch.setattr(python_device, "MISSING", {torch.float64} if request.param == "without" else set())
    devices.has_float64.cache_clear()


def on_device(middle=None):
    """No `build` seeds anything, so each rerun depends on the restored generators."""
    arguments = training(loss=lambda run, batch: classified(run, [x.to(python_device.NAME) for x in batch]))

    def build():
        model = mlp(nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.3), middle or nn.Tanh()).to(DEVICE)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}

    return arguments | {"build": build}


def test_a_right_step_passes_and_the_generator_stays():
    arguments, before = on_device(), GENERATOR.get_state()
    assert "dropout against float64" not in assert_right(arguments).summary()
    assert GENERATOR.get_state().equal(before)


def test_a_hook_on_a_weight_reaches_float64():
    arguments = on_device()

    def build():
        (run := arguments["build"]())["model"][0].weight.register_hook(lambda grad: grad * 0.9)
        return run

    assert_wrong(arguments | {"build": build}, "not the derivative")


def test_a_wrong_gradient_and_a_wrong_kernel_fail(monkeypatch):
    assert_wrong(on_device(Applying(lambda x: x * x.detach())), "detach")
    monkeypatch.setitem(python_device.KERNELS, "tanh_backward", lambda op, *x, **y: op(*x, **y).mul_(1.001))
    assert_wrong(on_device(), "tanh_backward")


def recorded(recorder, *, float64, draws=0):
    arguments = on_device(Applying(lambda x: x + torch.randn_like(x) / 8))
    run, step, batches = arguments["build"](), arguments["step"], arguments["batches"]
    torch.randn(draws, device=DEVICE)
    with recorder(run["model"], run["optimizer"]) as recording:
        if float64:
            recording.float64(step, run, batches[0])
        losses = [step(run, batch) for batch in batches[:1]]
        recording.step(loss=losses[0])
    return float(losses[0])


def test_the_float64_run_draws_the_same_and_changes_nothing(tmp_path):
    ref, port = tmp_path / "ref", tmp_path / "port"
    loss = recorded(lambda *x: record(ref, *x), float64=True)
    assert loss == recorded(lambda *x: record(port, *x), float64=False)
    result = compare(ref, port)
    result.assert_ok()
    assert result.strength == "float64 reference"
    assert 0 < max(row.gap or 0 for row in result.rows if row.stage == "forward") < 1e-6


def test_golden_steps_start_from_the_stored_generator(tmp_path):
    for draws, update in ((0, True), (5, False)):
        fixture = Golden(tmp_path / "test.py", "step", tmp_path / "scratch", update=update)
        recorded(fixture, float64=True, draws=draws)
        fixture.finish()


@pytest.mark.parametrize("keeps", [True, False])
def test_a_resume_has_to_keep_the_generator(keeps):
    arguments = on_device()

    def save(run, path):
        states = {name: part.state_dict() for name, part in run.items()}
        torch.save(
            (
                torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, states),
                MODULE.get_rng_state(),
            ),
            path,
        )

    def load(run, path):
        states, generator = torch.load(path)
        for name, state in states.items():
            run[name].load_state_dict(state)
        if keeps:
            MODULE.set_rng_state(generator)

    def step(run, index):
        return arguments["step"](run, arguments["batches"][index % 3])

    result = verify_resume(build=arguments["build"], step=step, save=save, load=load)
    assert result.diagnosis == (() if keeps else ("lost random state: global torch.npu",)), result
