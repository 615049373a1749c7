"""A part that takes no step before the save is the same whether it is saved or not."""

import pickle

import pytest

from conformance import verify_resume

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Detected call")]


def schedule_of(torch, optimizer):
    kinds = torch.optim.lr_scheduler
    return kinds.SequentialLR(optimizer, [kinds.LinearLR(optimizer), kinds.StepLR(optimizer, 5)], [50])


def torch_loop(torch, optimizer, slow, forgotten):
    """`slow` acts at every fourth step only."""
    nn, optim = torch.nn, torch.optim

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        body = getattr(optim, optimizer[0])(model[:2].parameters(), 0.01, *optimizer[1:])
        head = getattr(optim, optimizer[0])(model[2].parameters(), 0.01, *optimizer[1:])
        schedule = schedule_of(torch, head)
        return {"model": model, "body": body, "head": head, "schedule": schedule, "log": {"last_epoch": 0}}

    def step(run, index):
        run["model"].zero_grad()
        run["model"](
            torch.randn(8, 3, generator=torch.Generator().manual_seed(index))
        ).square().mean().backward()
        for name in ("body", "head", "schedule"):
            if name not in slow or index % 4 == 3:
                run[name].step()

    def save(run, path):
        torch.save({name: run[name].state_dict() for name in run.keys() - {"log", forgotten}}, path)

    def load(run, path):
        for name, state in torch.load(path).items():
            run[name].load_state_dict(state)

    return {"build": build, "step": step, "save": save, "load": load}


@pytest.mark.parametrize(
    ("optimizer", "slow", "forgotten", "cause"),
    [
        (["AdamW"], ["body", "head", "schedule"], "head", "body, head took no step"),
        (["AdamW"], ["body"], "body", "body took no step"),
        (["SGD", 0.9], ["body"], "body", "body took no step"),
        (["SGD"], ["schedule"], "schedule", "schedule took no step"),
        (["SGD"], ["body", "head"], "model", None),
    ],
)
def test_a_part_that_never_stepped_is_no_evidence(torch, optimizer, slow, forgotten, cause):
    result = verify_resume(**torch_loop(torch, optimizer, slow, forgotten if cause else None))
    assert result.status == "inconclusive"
    assert (cause or "no optimizer moved a parameter") in result.diagnosis[0]
    assert verify_resume(**torch_loop(torch, optimizer, slow, forgotten), steps=4).status == "fail"
    verify_resume(**torch_loop(torch, optimizer, slow, None), steps=4).assert_ok()


def test_a_scheduler_that_waits_for_the_epoch_passes_if_load_sets_it(torch):
    verify_resume(**torch_loop(torch, ["AdamW"], ["schedule"], None)).assert_ok()
    loop = torch_loop(torch, ["AdamW"], ["schedule"], "schedule")

    def load_and_start_anew(run, path):
        run["head"].param_groups[0]["lr"] = 0.01  # or the warm-up would scale it twice
        run["schedule"] = schedule_of(torch, run["head"])
        loop["load"](run, path)

    assert verify_resume(**loop | {"load": load_and_start_anew}).status == "inconclusive"


def test_an_optax_state_that_waits_for_a_replay_buffer_is_no_evidence():
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    adam = optax.adam(0.1)

    def build():
        params = jax.numpy.ones(3)
        return {"params": params, "opt_state": adam.init(params), "replay": jax.numpy.zeros(20)}

    def step(run, index):
        run["replay"] = run["replay"].at[index].set(index + 1.0)
        if index >= 3:
            updates, run["opt_state"] = adam.update(run["params"] * run["replay"].sum(), run["opt_state"])
            run["params"] = optax.apply_updates(run["params"], updates)

    def resume(steps):
        return verify_resume(
            build=build,
            step=step,
            save=lambda run, path: path.write_bytes(
                pickle.dumps({key: run[key] for key in ("params", "replay")})
            ),
            load=lambda run, path: run.update(pickle.loads(path.read_bytes())),
            steps=steps,
        )

    assert (resume(3).status, resume(4).status) == ("inconclusive", "fail")
