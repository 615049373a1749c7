"""A small PyTorch run with anything else in it, resumed."""

import pytest

from conformance import verify_resume

torch = pytest.importorskip("torch")
nn = torch.nn


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def train(run, index):
    run["optimizer"].zero_grad()
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(index))
    loss = run["model"](inputs).square().mean() + 10 / (1 + index)  # it falls at every step
    loss.backward()
    run["optimizer"].step()
    return loss


def resume(more=lambda run: {}, before=None, after=None, model=mlp, kept=None, skip=("step 0",)):
    """A run with `more` in it. The checkpoint has the model, the optimizer and the dict `kept(run)`."""

    def build():
        run = {"model": model()}
        run["optimizer"] = torch.optim.AdamW(run["model"].parameters(), 0.01)
        run.update(more(run))
        return run

    def step(run, index):
        if before:
            before(run, index)
        loss = train(run, index)
        if after:
            after(run, loss.item())
        return loss

    def save(run, path):
        states = {name: run[name].state_dict() for name in ("model", "optimizer")}
        torch.save((states, kept and kept[0](run)), path)

    def load(run, path):
        states, extra = torch.load(path, weights_only=False)
        for name, state in states.items():
            run[name].load_state_dict(state)
        if kept:
            kept[1](run, extra)

    return verify_resume(build=build, step=step, save=save, load=load, steps=2, skip=skip)


def names(result, state):
    return {row.tensor for row in result.rows if row.state == state}


def assert_names(result, cause):
    assert (result.status, cause in "\n".join(result.diagnosis)) == ("fail", True), result


def count(holder):
    holder.count = vars(holder).get("count", 0) + 1


def subclass(base, *args):
    return type("Mine", (base,), {})(*args)


def put(item):
    return lambda store, index: store.__setitem__(index, item(index))
