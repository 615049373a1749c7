"""Faults of the save and the load themselves, each beside its fixed twin."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from resumes import assert_names

from conformance import verify_resume
from conformance.errors import InputError

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn = torch.nn
PARTS = ("model", "ema", "optimizer")


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.2), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    run = {"model": model, "ema": copy.deepcopy(model).requires_grad_(False), "step": 0}
    run |= {"optimizer": torch.optim.AdamW(model.parameters(), 0.1), "saves": 0, "last": None}
    return run | {"data": itertools.count()}


def step(run, index):
    loss = run["model"](torch.randn(4, 3) + next(run["data"])).square().mean()
    run["optimizer"].zero_grad()
    loss.backward()
    run["optimizer"].step()
    for average, weight in zip(run["ema"].parameters(), run["model"].parameters(), strict=False):
        average.data.lerp_(weight.data, 0.5)
    run["step"] += 1
    return loss


def state(run):
    return {name: run[name].state_dict() for name in PARTS} | {
        "step": run["step"],
        "rng": torch.get_rng_state(),
    }


def restore(run, saved):
    for name in PARTS:
        run[name].load_state_dict(saved[name])
    run["step"], run["data"] = saved["step"], itertools.count(saved["step"])
    torch.set_rng_state(saved["rng"])


def save(run, path):
    torch.save(state(run), path)


def load(run, path):
    restore(run, torch.load(path))


def check(**changes):
    return verify_resume(**{"build": build, "step": step, "save": save, "load": load} | changes)


def test_the_twin_of_them_all_passes():
    result = check()
    assert (result.status, result.untested) == ("pass", ())


def swap_in_ema(run):
    run["model"].load_state_dict(run["ema"].state_dict())


DISTURBANCES = {
    "casts float32 to float16: model.0.weight": lambda run: run["model"].half(),
    "leaves the model in eval(): model.training": lambda run: run["model"].eval(),
    "changes parameters: model.0.weight": swap_in_ema,
    "draws from a generator that the steps use, or seeds it: global torch": lambda run: torch.rand(1),
    "changes nothing that can be seen; look for an iterator": lambda run: next(run["data"]),
    "changes optimizer: optimizer.param_groups.0.lr": lambda run: (
        run["optimizer"].param_groups[0].update(lr=1)
    ),
}


@pytest.mark.parametrize("first", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("deed", DISTURBANCES)
def test_a_save_that_disturbs_the_run(deed, first):
    def disturbing(run, path):
        for action in [DISTURBANCES[deed], lambda run: save(run, path)][:: 1 if first else -1]:
            action(run)

    assert_names(check(save=disturbing), f"the save disturbs the run: it {deed}")


def test_a_harmless_save():
    def harmless(run, path):
        run["saves"] += 1
        run["model"].eval()  # each step sets the mode
        np.random.rand()  # no step draws from it
        save(run, path)
        run["last"], run["best"] = str(path), copy.deepcopy(run["model"].state_dict())

    def training(run, index):
        run["model"].train()
        return step(run, index)

    result = check(save=harmless, step=training)
    result.assert_ok()
    assert "only save or load sets them: saves, last" in result.notes[-1]


def test_a_count_of_saves_that_the_steps_use():
    def counting(run, path):
        run["saves"] += 1
        save(run, path)

    def slowing(run, index):
        run["optimizer"].param_groups[0]["lr"] = 0.1 / (1 + run["saves"])
        return step(run, index)

    assert_names(check(save=counting, step=slowing), "the save disturbs the run: it changes saves: saves")


def test_where_no_two_builds_are_the_same_the_save_is_judged_by_what_it_changes():
    def unseeded():
        run = build()
        run["model"][0].bias.data += np.random.default_rng().random()
        return run

    result = check(build=unseeded)
    assert (result.status, "a save that disturbs" in result.untested[0]) == ("pass", True)
    swapping = check(build=unseeded, save=lambda run, path: (swap_in_ema(run), save(run, path)))
    assert_names(swapping, "the save disturbs the run: it changes parameters")


def load_unless_new(run, path):
    if (saved := torch.load(path))["step"]:
        restore(run, saved)


def save_the_last_index(run, path):
    torch.save(state(run) | {"step": max(run["step"] - 1, 0)}, path)


def load_the_next_index(run, path):
    saved = torch.load(path)
    restore(run, saved | {"step": saved["step"] + 1})


def load_with_a_slot(run, path):
    load(run, path)
    run["optimizer"].state_dict()["state"][0]["step"].add_(0)


def step_without_draws(run, index):
    torch.manual_seed(index)
    return step(run, index)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"load": load_unless_new}, "the load is skipped"),
        ({"load": load_unless_new, "step": step_without_draws}, "the load is skipped"),
        ({"save": save_the_last_index, "load": load_the_next_index}, "lost step: step"),
        ({"load": load_with_a_slot}, "the load raises KeyError: 0"),
        (
            {"save": lambda run, path: (save(run, path), state(run)["optimizer"]["state"][0])},
            "the save raises",
        ),
    ],
)
def test_a_checkpoint_at_step_0(changes, cause):
    result = check(**changes)
    assert_names(result, cause)
    assert result.diagnosis[0].endswith("(with a checkpoint at step 0)")
    skipping = check(**changes, skip=["step 0"])
    assert (skipping.status, "step 0" in skipping.untested[0]) == ("pass", True)


def test_a_save_to_a_place_of_its_own_still_passes(tmp_path):
    def save_once(run, _):
        (tmp_path / "once").mkdir()
        save(run, tmp_path / "once" / "state")

    once = check(save=save_once, load=lambda run, _: load(run, tmp_path / "once" / "state"))
    latest = check(
        save=lambda run, _: save(run, tmp_path / f"{run['step']}.pt"),
        load=lambda run, _: load(run, max(tmp_path.glob("*.pt"))),
    )
    for result in (once, latest):
        assert (result.status, result.untested[0].startswith("a checkpoint at step 0, as")) == ("pass", True)


def in_memory(on_save, on_load):
    store = {}
    return {
        "save": lambda run, path: store.update({path: on_save(state(run))}),
        "load": lambda run, path: restore(run, on_load(store[path])),
    }


def test_a_checkpoint_in_memory():
    assert_names(check(**in_memory(dict, copy.deepcopy)), "the checkpoint shares memory with the live run")
    aliasing = check(**in_memory(copy.deepcopy, dict))
    assert_names(aliasing, "shares memory with the checkpoint, and training changes it: optimizer.state.0")
    check(**in_memory(copy.deepcopy, copy.deepcopy)).assert_ok()


@pytest.mark.parametrize(("mode", "status"), [("r+", "fail"), ("c", "pass")])
def test_a_mapped_file_that_is_written_through(mode, status):
    result = check(
        build=lambda: {"weights": np.ones(3)},
        step=lambda run, index: run["weights"].__imul__(0.9).sum(),
        save=lambda run, path: path.write_bytes(run["weights"].tobytes()),
        load=lambda run, path: run.update(weights=np.memmap(path, mode=mode, dtype=float)),
    )
    assert (result.status, "shares memory with the checkpoint" in str(result)) == (status, status == "fail")


def untie(run):
    run["model"][2].weight = nn.Parameter(run["model"][0].weight.detach().clone())


def untie_the_frozen(run):
    run["ema"][2].weight = nn.Parameter(run["ema"][0].weight.clone(), requires_grad=False)


def assign(run):
    run["model"].load_state_dict(copy.deepcopy(run["model"].state_dict()), assign=True)


def alias_ema(run):
    run["ema"][0].bias.data = run["model"][0].bias.data


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (untie, "tied weights come back untied: model.0.weight with model.2.weight"),
        (untie_the_frozen, "tied weights come back untied: ema.0.weight with ema.2.weight"),
        (assign, "tied weights come back untied: model.0.weight with model.2.weight"),  # on one memory
        (assign, "the optimizer no longer holds model.0.weight, model.0.bias"),
        (alias_ema, "loaded state shares memory within the run: model.0.bias with ema.0.bias"),
    ],
)
def test_ties_that_the_load_changes(then, cause):
    assert_names(check(load=lambda run, path: (load(run, path), then(run))), cause)


def test_an_array_under_two_names_need_not_come_back_as_one():
    def descend(run, index):
        run["weights"] = run["latest"] = run["weights"] * 0.9

    check(
        build=lambda: dict.fromkeys(["weights", "latest"], np.ones(3)),
        step=descend,
        save=lambda run, path: path.write_bytes(pickle.dumps({name: run[name].copy() for name in run})),
        load=lambda run, path: run.update(pickle.loads(path.read_bytes())),
    ).assert_ok()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"skip": "step 0"}, "skip takes a list"),
        ({"skip": ["step0"]}, "did you mean 'step 0'"),
        ({"load": None}, "takes build=, step=, save= and load="),
        ({"batches": []}, "takes build=, step=, save= and load="),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        check(**changes)
