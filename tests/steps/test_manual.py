"""The examples on the pages about recording and comparing, as they stand there."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from manual import blocks

import conformance
from conformance.steps.golden.fixture import Golden
from conformance.steps.recording.stored import open_recording

BATCHES = [np.random.RandomState(seed).standard_normal((8, 5)).astype("f") * 3 for seed in range(2)]


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = ("recording", "compare", "name-maps", "golden")
    examples = [block for name in pages for block in blocks(f"docs/{name}.md", "python")]
    return dict(zip(["torch", "jax", "settings", "compare", "convert", "golden"], examples, strict=True))


@pytest.fixture
def loop(torch):
    def build(seed, lr=0.1):
        torch.manual_seed(seed)
        model = torch.nn.Linear(5, 3, bias=False)
        return model, torch.optim.SGD(model.parameters(), lr)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        (loss := model(torch.tensor(batch)).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return build, step


def test_recording_comparing_and_converting(page, loop):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    build, step = loop
    model, optimizer = build(0)
    chain = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))
    params = {"kernel": model.weight.detach().numpy().T.copy()}

    @jax.jit
    def port_step(params, stats, opt_state, batch):
        loss, grads = jax.value_and_grad(lambda p: ((batch @ p["kernel"]) ** 2).mean())(params)
        updates, opt_state = chain.update(grads, opt_state)
        return loss, grads, optax.apply_updates(params, updates), stats, opt_state

    names = {"conformance": conformance, "model": model, "optimizer": optimizer, "batches": BATCHES}
    names |= {"params": params, "stats": {}, "opt_state": chain.init(params), "port_step": port_step}
    names |= {"train_step": lambda batch: step(model, optimizer, batch)}
    exec(page["torch"] + page["jax"] + page["compare"], names.copy())

    shutil.copy("runs/jax/map.found.toml", "map.toml")
    exec(page["convert"], names := {"conformance": conformance, "torch_model": build(0)[0]})
    assert np.array_equal(names["arrays"]["kernel"], params["kernel"])


def test_the_settings(page):
    exec(page["settings"], names := {"schedule": lambda done: 0.5 + done})
    params = {name: np.ones(2) for name in ("head.kernel", "head.bias", "backbone.kernel")}
    with conformance.record("run", params=params, settings=names["settings"]) as run:
        run.step(loss=1.0, grads=params, params=params)
    settings = open_recording(Path("run")).steps[0].notes.settings
    found = {name: (x.optimizer.lr, x.optimizer.weight_decay) for name, x in settings.by_param().items()}
    assert (found, settings.clip.limit) == ({"head.kernel": (0.5, 0.1), "head.bias": (0.5, 0)}, 1.0)


def test_golden_steps(page, loop, tmp_path):
    build, step = loop

    def run(lr, update=False):
        names = {"build_small_model": lambda seed: build(seed, lr), "two_fixed_batches": lambda: BATCHES}
        exec(page["golden"], names := names | {"train_step": step})
        golden = Golden(tmp_path / "test.py", "step", tmp_path / "scratch", update=update)
        names["test_training_step"](golden)
        golden.finish()

    run(0.1, update=True)
    run(0.1)
    with pytest.raises(AssertionError, match="stage update"):
        run(0.3)
