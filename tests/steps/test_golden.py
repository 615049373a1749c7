"""The fixture, in a project of its own."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import by_hand
import pytest

from conformance.steps.golden.fixture import Golden

TEST = """
import os, pytest, by_hand

@pytest.mark.parametrize("name", ["a/b"])
def test_step(request, name):
    request.addfinalizer(lambda: 1 / ("TEARDOWN" not in os.environ))
    conformance_golden = request.getfixturevalue("conformance_golden")
    options = {"lr": float(os.environ["RATE"]), "steps": int(os.environ["STEPS"])}
    by_hand.train(None, record=conformance_golden, settings=by_hand.ADAM, **options)
    assert "BROKEN" not in os.environ
"""


@pytest.mark.slow
def test_golden_steps_are_recorded_only_by_flag_and_compared_on_every_run(tmp_path):
    (tmp_path / "test_model.py").write_text(TEST)

    def run(*flags, rate=0.01, steps=2, **variables):
        variables |= {
            "RATE": str(rate),
            "STEPS": str(steps),
            "PYTHONPATH": str(Path(by_hand.__file__).parent),
        }
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [sys.executable, "-m", "pytest", "-p", "conformance.pytest_plugin", *flags]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        return done.returncode, done.stdout

    def stored():
        return {path: path.read_bytes() for path in (tmp_path / "golden").rglob("*.*") if path.is_file()}

    code, output = run()
    assert (code, "record them with --conformance-update" in output, stored()) == (1, True, {})
    assert run("--conformance-update")[0] == 0
    golden = stored()
    assert tmp_path / "golden" / "test_model" / "test_step[a%2Fb]" / "record.json" in golden
    assert run()[0] == 0
    code, output = run(rate=0.03)
    assert (code, "Adam.lr is 0.03 instead of 0.01" in output) == (1, True)
    assert run(steps=1)[0] == 1
    assert run("--conformance-update", steps=0)[0] == 1
    assert run("--conformance-update", steps=3, BROKEN="after the steps")[0] == 1
    assert run("--conformance-update", steps=3, TEARDOWN="fails")[0] == 1
    code, output = run("--conformance-update", rate=0.03)  # against its settings
    assert (code, "not stored" in output) == (1, True)
    assert stored() == golden


@pytest.fixture
def golden(tmp_path):
    """Runs a test's body: the first time to store its steps, and then to compare with them."""

    def run(body):
        is_first = not (tmp_path / "golden").exists()
        body(fixture := Golden(tmp_path / "test.py", "step", tmp_path / "scratch", update=is_first))
        fixture.finish()

    return run


def training(torch, *, draws=0, name="hidden", base=100.0, scale=1, clip=None, jitter=False, **options):
    nn = torch.nn

    def body(fixture):
        torch.manual_seed(0)
        batches = torch.randn(3, 8, 5)
        batches = batches.nextafter(batches * 2) if jitter else batches
        torch.rand(draws)
        model = nn.ModuleDict({name: nn.Linear(5, 6), "head": nn.utils.spectral_norm(nn.Linear(6, 2))})
        model.register_buffer("table", base ** -torch.arange(0, 1, 0.2))
        model.features = nn.Parameter(torch.randn(5, 5), requires_grad=False)
        model.places = nn.Parameter(torch.arange(10.0).sin().reshape(2, 5) * scale, requires_grad=False)
        weight = torch.rand((), requires_grad=True)
        optimizer = torch.optim.Adam([*model.parameters(), weight], 0.01)

        def step(batch):
            optimizer.zero_grad()
            hidden = model[name](
                batch @ model.features * model.table * weight + model.places[1]
            ).tanh() + 0.1 * torch.randn(6)
            (loss := model["head"](hidden).square().mean()).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip or 1e9)
            optimizer.step()
            return loss

        step(batches[0])
        with fixture(model, optimizer, **options) as run:
            run.float64(step, batches[1])
            for batch in batches[1:]:
                run.step(loss=step(batch), batch=batch)

    return body


def test_a_test_starts_from_the_stored_weights_slots_and_generator(golden, torch):
    golden(training(torch))
    golden(training(torch, draws=3))
    golden(training(torch, draws=3, name="body", map={"hidden.*": "body.*"}))
    golden(training(torch, name="body"))
    with pytest.raises(AssertionError, match="stage setup"):
        golden(training(torch, draws=3, name="body"))
    with pytest.raises(AssertionError, match="table: starts with other values"):
        golden(training(torch, base=101.0))
    for draws in (0, 3):
        with pytest.raises(AssertionError, match="places: starts with other values"):
            golden(training(torch, draws=draws, scale=0))
    with pytest.raises(AssertionError, match="never took the golden steps"):
        golden(lambda fixture: None)


def with_a_still_tensor(torch, seed, make, *, as_parameter=False):
    def body(fixture):
        torch.manual_seed(seed)
        model = torch.nn.Linear(3, 2)
        model.frozen = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)).requires_grad_(False)
        if as_parameter:
            model.still = torch.nn.Parameter(make(), requires_grad=False)
        else:
            model.register_buffer("still", make())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with fixture(model, optimizer) as run:
            (loss := model.frozen(model(torch.ones(3))).sum() * model.still.mean()).backward()
            optimizer.step()
            run.step(loss=loss)

    return body


def waves(torch, base):
    angles = torch.arange(64.0)[:, None] * base ** -torch.arange(0, 1, 1 / 16)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


CHANGED_TABLES = {
    "reversed channels": lambda torch, new: torch.tensor([0.485, 0.456, 0.406][:: -1 if new else 1]),
    "a constant": lambda torch, new: torch.tensor([0.5] * 3 if new else [0.229, 0.224, 0.225]).view(3, 1, 1),
    "a temperature": lambda torch, new: torch.tensor(0.1 if new else 0.07).log(),
    "reversed frequencies": lambda torch, new: torch.logspace(*((-4, 0) if new else (0, -4)), 8),
    "another base": lambda torch, new: waves(torch, 100 if new else 10_000),
    "an inverted mask": lambda torch, new: (torch.ones(16, 16).tril() - int(new)).abs(),
}


@pytest.mark.parametrize("as_parameter", [False, True])
@pytest.mark.parametrize("table", CHANGED_TABLES)
def test_another_seed_hides_no_changed_table(golden, torch, table, as_parameter):
    def run(seed, new):
        make = partial(CHANGED_TABLES[table], torch, new)
        golden(with_a_still_tensor(torch, seed, make, as_parameter=as_parameter))

    run(0, new=False)
    run(1, new=False)
    with pytest.raises(AssertionError, match=r"(?s)still: starts with other values.*if still is random"):
        run(1, new=True)


@pytest.mark.parametrize("shape", [(32,), (4, 8), (16, 3, 3, 3)])
def test_random_buffers_and_small_frozen_layers_start_from_the_stored_values(golden, torch, shape):
    for seed in range(5):
        golden(with_a_still_tensor(torch, seed, partial(torch.randn, shape)))


def test_batches_may_differ_in_the_last_bit_on_another_cpu(golden, torch, monkeypatch):
    golden(training(torch))
    golden(training(torch, jitter=True))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    golden(training(torch, jitter=True))


def test_steps_that_clip_without_saying_so_are_not_stored(golden, torch, tmp_path):
    with pytest.raises(AssertionError, match=r"clip_norm is 0\.01 instead of none"):
        golden(training(torch, clip=0.01))
    assert not (tmp_path / "golden").exists()


def test_trees_of_arrays_start_from_the_stored_weights(golden):
    params = by_hand.start()
    params["first"]["w"] += 1
    golden(lambda fixture: by_hand.train(None, record=fixture))
    golden(lambda fixture: by_hand.train(None, record=fixture, params=params))
    assert (params["first"]["w"] == by_hand.start()["first"]["w"]).all()
