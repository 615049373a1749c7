"""A step whose kernels add in any order: a right resume never fails, and a wrong one still does."""

import copy
import random

import pytest
from resumes import assert_names, names, resume, torch
from verdicts import each_of

from conformance import verify_resume

pytest.importorskip("torch")

from gpu_kernels import Graph, atomic, tokens


def resumed(after=lambda run, loss: None, more=lambda run: {}, kept=("model", "optimizer")):
    torch.manual_seed(0)
    batches = [tokens() for _ in range(4)]

    def build():
        model = Graph()
        run = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}
        return run | more(run)

    def step(run, index):
        run["optimizer"].zero_grad()
        loss = torch.nn.functional.cross_entropy(run["model"](batches[index][0]), batches[index][1])
        loss.backward()
        run["optimizer"].step()
        after(run, loss.detach())
        return loss

    def save(run, path):
        torch.save({name: run[name].state_dict() for name in kept}, path)

    def load(run, path):
        for name, state in torch.load(path).items():
            run[name].load_state_dict(state)

    with atomic():
        return verify_resume(build=build, step=step, save=save, load=load, steps=2)


def a_copy(run):
    return {"copy": copy.deepcopy(run["model"]).requires_grad_(False)}


def following(rate):
    def after(run, _):
        for own, theirs in zip(run["copy"].parameters(), run["model"].parameters(), strict=True):
            own.lerp_(theirs.detach(), rate)

    return after


RIGHT = {
    "plain": {},
    "the last loss": {
        "after": lambda run, loss: run.update(last=loss.repeat(2)),
        "more": lambda _: {"last": None},
    },
    "a copy that each step sets": {"after": following(1.0), "more": a_copy},
}


@each_of(RIGHT, full=["plain", "the last loss"])
def test_a_right_resume_is_inconclusive_and_says_why(row):
    result = resumed(**row)
    assert (result.status, names(result, "lost")) == ("inconclusive", set()), result
    assert "use_deterministic_algorithms" in result.diagnosis[-1]


def test_lost_state_still_fails():
    assert_names(resumed(kept=["model"]), "lost optimizer")
    assert_names(resumed(kept=["optimizer"]), "lost parameters")
    assert_names(resumed(following(0.5), a_copy), "lost parameters: copy")


def now_and_then(odd):
    """The last bit comes out otherwise in these of all the steps that the check takes."""
    count = iter(range(10_000))

    def after(run, _):
        if next(count) in odd:
            (weight := run["model"][0].weight.data).copy_(weight.nextafter(2 * weight))

    return resume(after=after)


@pytest.mark.parametrize("odd", [{7}, {3, 7}], ids=["in the run that saves", "in both first runs"])
def test_bits_that_agree_by_chance_prove_no_fault(odd):
    assert now_and_then(odd).status == "inconclusive"


@pytest.mark.full
@pytest.mark.parametrize("chance", [0.03, 0.1, 0.2, 0.4])
def test_bits_that_seldom_differ(chance):
    draw = random.Random(0).random
    results = [now_and_then({at for at in range(200) if draw() < chance}) for _ in range(50)]
    assert {"inconclusive"} <= {each.status for each in results} <= {"inconclusive", "pass"}
