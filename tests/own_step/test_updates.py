"""The update is the optimizer's formula, and the clip, the scale and the schedule take effect in order."""

import copy
import io

import pytest
from own_steps import F, adamw, classified, examples, mlp, nn, sgd, torch, training
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR
from verdicts import assert_right, assert_undecided, assert_wrong, each_of

CLIPPED = {"settings": {"clip_norm": 0.05}}
SCHEDULED = {
    "parts": {"scheduler": lambda run: torch.optim.lr_scheduler.ExponentialLR(run["optimizer"], 0.5)}
}
HALVING = {"optimizer": "adamw", "lr": lambda done: 0.01 * 0.5**done, "weight_decay": 0.01}


def in_fp16(run, batch):
    with torch.autocast("cpu", torch.float16):
        return classified(run, batch)


def scaled(actions, start=2.0**10, **arguments):
    parts = {"scaler": lambda _: torch.amp.GradScaler("cpu", init_scale=start)}
    return training(actions, loss=in_fp16, parts=parts, **arguments)


def clip_to(limit, of=lambda model: [model.parameters()]):
    return lambda run: [nn.utils.clip_grad_norm_(each, limit) for each in of(run["model"])]


def clip_by_hand(run):
    grads = [each.grad for each in run["model"].parameters()]
    length = torch.cat([each.flatten() for each in grads]).norm()
    torch._foreach_mul_(grads, min(1.0, 0.05 / float(length)))


def remake(run):
    adamw(run["model"]).step()


class CoupledDecay(torch.optim.AdamW):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data.mul_(1 - 1e-3)
        super().step()


class Sign(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param -= 0.01 * param.grad.sign()


class OwnAdam(Sign):
    def __init__(self, params, first_count):
        super().__init__(params)
        self.count = first_count

    @torch.no_grad()
    def step(self):
        for param in (each for each in self.param_groups[0]["params"] if each.grad is not None):
            mean, square = self.state[param].setdefault("moments", torch.zeros(2, *param.shape).to(param))
            mean.lerp_(param.grad, 0.1)
            square.lerp_(param.grad**2, 0.001)
            root = (square / (1 - 0.999**self.count)).sqrt()
            param -= 0.01 * mean / (1 - 0.9**self.count) / (root + 1e-8)
        self.count += 1


def own_adam(first_count):
    return training(
        optimizer=lambda model: OwnAdam(model.parameters(), first_count),
        settings={"optimizer": "adam", "lr": 0.01},
    )


def accumulating(divisor, actions=(), **arguments):
    def step(run, batch):
        run["optimizer"].zero_grad()
        losses = [classified(run, each) for each in batch]
        for loss in losses:
            (loss / divisor).backward()
            for action in actions:
                action(run)
        run["optimizer"].step()
        return sum(losses) / len(losses)

    return training(batch=lambda: [examples(), examples()], **arguments) | {"step": step}


def mid_run(keeps_state=True):
    arguments = training("zero backward step schedule", **SCHEDULED)
    run, saved = arguments["build"](), io.BytesIO()
    for batch in arguments["batches"] * 2:
        arguments["step"](run, batch)
    torch.save({name: part.state_dict() for name, part in run.items()}, saved)

    def build():
        run = arguments["build"]()
        for name, state in torch.load(io.BytesIO(saved.getvalue())).items():
            run[name].load_state_dict(state)
        return run

    return arguments | {"build": build}


def adversarial(clears_critic=True):
    def build():
        torch.manual_seed(0)
        maker, critic = nn.Sequential(nn.Linear(3, 6), nn.Tanh()), mlp()
        return maker, critic, adamw(maker), adamw(critic)

    def step(run, batch):
        maker, critic, for_maker, for_critic = run
        made = maker(torch.randn(8, 3))
        if clears_critic:
            for_critic.zero_grad()
        (F.softplus(critic(made.detach())).mean() + F.softplus(-critic(batch[0])).mean()).backward()
        for_critic.step()
        for_maker.zero_grad()
        (loss := F.softplus(-critic(made)).mean()).backward()
        for_maker.step()
        return loss

    return training() | {"build": build, "step": step}


def actor_and_critic(clears_between, every=1):
    def build():
        torch.manual_seed(0)
        policy, model = nn.Linear(6, 6), mlp()
        return {"policy": policy, "model": model, "actor": adamw(policy), "critic": adamw(model), "steps": 0}

    def step(run, batch):
        run["steps"] += 1
        run["actor"].zero_grad()
        run["critic"].zero_grad()
        if run["steps"] % every == 0:
            run["model"](run["policy"](batch[0])).mean().backward()
            run["actor"].step()
        if clears_between:
            run["critic"].zero_grad()
        (loss := classified(run, batch)).backward()
        run["critic"].step()
        return loss

    return training() | {"build": build, "step": step}


def listed_twice(model):
    return torch.optim.SGD([*model.parameters(), model[0].weight], 0.1)


def scheduled_by_loss():
    def step(run, batch):
        run["scheduler"].step(loss := arguments["step"](run, batch).item())
        return loss

    arguments = training(**SCHEDULED)
    return arguments | {"step": step}


def two_optimizers(*actions):
    def matrices(model):
        return torch.optim.Muon([each for each in model.parameters() if each.ndim == 2])

    def vectors(run):
        return torch.optim.Adam([each for each in run["model"].parameters() if each.ndim == 1])

    def zero(run):
        run["model"].zero_grad()

    return training(
        zero, "backward clip step", *actions, optimizer=matrices, parts={"other": vectors}, **CLIPPED
    )


def stale_scheduler(run):
    return torch.optim.lr_scheduler.ExponentialLR(adamw(copy.deepcopy(run["model"])), 0.5)


WRONG = {
    "never cleared": (training("backward step"), "left over .*zero_grad"),
    "cleared too late": (training("backward zero step"), "cleared before any update"),
    "step before backward": (training("zero step backward"), "cleared|before"),
    "never stepped": (training("zero backward"), "never called"),
    "one of two never stepped": (two_optimizers(), r"step\(\) of other is never called"),
    "critic keeps the maker's gradients": (adversarial(clears_critic=False), "left over"),
    "critic adds the maker's gradients of this step": (
        actor_and_critic(False),
        "loss of actor leaves gradients",
    ),
    "stepped twice": (training("zero backward step step"), "two updates"),
    "parameter listed twice": (training(optimizer=listed_twice), "holds the memory of 0.weight twice"),
    "scheduler is given the loss": (scheduled_by_loss(), "takes it for the epoch"),
    "rate stays zero": (
        training(parts={"scheduler": lambda run: LambdaLR(run["optimizer"], lambda done: done / 10)}),
        "no weight changes",
    ),
    "clip after the update": (training("zero backward step clip"), "after optimizer.step"),
    "clip after the update, imported by name": (
        training("zero backward step", lambda run: clip_grad_norm_(run["model"].parameters(), 1)),
        "after optimizer.step",
    ),
    "clip before backward": (training("zero clip backward step"), "before backward"),
    "clip missing": (training(**CLIPPED), "no effect"),
    "clip missing, at a limit that is not reached": (training(settings={"clip_norm": 1e3}), "no effect"),
    "clip to another limit": (training("zero backward", clip_to(0.06), "step", **CLIPPED), "not as stated"),
    "clip of each layer": (
        training("zero backward", clip_to(0.05, lambda x: [y.parameters() for y in x]), "step", **CLIPPED),
        "all of the optimizer's parameters at once",
    ),
    "clip by value for by norm": (training("zero backward clamp step", **CLIPPED), "clip"),
    "clip of each micro-batch": (accumulating(2, [clip_to(0.05)]), "between the backward passes"),
    "clip before unscaling": (scaled("zero backward clip scaled_step update"), "before they are unscaled"),
    "never unscaled": (scaled("zero backward step"), "loss scale still in them"),
    "micro-batches not averaged": (accumulating(1), "2 times"),
    "micro-batches averaged twice": (accumulating(4), "0.5 times"),
    "schedule first": (training("zero backward schedule step", **SCHEDULED), "first rate is skipped"),
    "schedule twice": (training("zero backward step schedule schedule", **SCHEDULED), "too fast"),
    "schedule of another optimizer": (
        training("zero backward step schedule", parts={"scheduler": stale_scheduler}),
        "optimizer that never steps",
    ),
    "stated schedule not followed": (training(settings=HALVING, **SCHEDULED), "lr|rate"),
    "optimizer made in each step": (
        training(lambda run: run["model"].zero_grad(), "backward", remake, optimizer=lambda _: None),
        "made anew",
    ),
    "subclass with another formula": (
        training(optimizer=lambda model: CoupledDecay(model.parameters())),
        "weight_decay|outside the optimizer|formula",
    ),
    "own Adam that counts from 2": (own_adam(2), "."),
}
RIGHT = {
    "cleared last": training("backward step zero"),
    "cleared to zeros": training(lambda run: run["optimizer"].zero_grad(False), "backward step"),
    "clip": training("zero backward clip step", **CLIPPED),
    "clip, not stated": training("zero backward clip step"),
    "clip that is not reached": training("zero backward", clip_to(1e3), "step", settings={"clip_norm": 1e3}),
    "clip by the largest element": training(
        "zero backward", lambda run: clip_grad_norm_(run["model"].parameters(), 0.01, "inf"), "step"
    ),
    "clip by hand": training("zero backward", clip_by_hand, "step", **CLIPPED),
    "clip by value": training("zero backward clamp step", settings={"clip_value": 0.01}),
    "scaler": scaled("zero backward unscale clip scaled_step update", **CLIPPED),
    "scaler that skips at first": scaled("zero backward scaled_step update", start=2.0**24),
    "scaler with a fused kernel": scaled(
        "zero backward scaled_step update",
        start=2.0**20,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True),
    ),
    "micro-batches": accumulating(2),
    "schedule": training("zero backward step schedule", settings=HALVING, **SCHEDULED),
    "schedule by epochs": training(**SCHEDULED),
    "Nesterov": training(optimizer=lambda model: sgd(model, momentum=0.9, nesterov=True, foreach=True)),
    "own Adam": own_adam(1),
    "from a checkpoint": mid_run(),
    "two optimizers": two_optimizers(lambda run: run["other"].step()),
    "adversarial": adversarial(),
    "actor and critic": actor_and_critic(True),
    "actor on every fifth step": actor_and_critic(True, every=5),
}


@each_of(WRONG)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_wrong(row):
    assert_wrong(*row)


@each_of(RIGHT)
def test_right(row):
    assert_right(row)


def test_an_unknown_optimizer_is_no_pass_until_it_is_declared():
    arguments = training(optimizer=lambda model: Sign(model.parameters()))
    assert_undecided(arguments, r'deliberate=\["update"\]')
    assert "the update, as declared" in assert_right(arguments | {"deliberate": ["update"]}).untested


def test_an_optimizer_that_searches_a_line_is_no_false_alarm():
    def step(run, batch):
        def closure():
            run["optimizer"].zero_grad()
            (loss := classified(run, batch)).backward()
            return loss

        return run["optimizer"].step(closure)

    arguments = training(optimizer=lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3))
    assert_right(arguments | {"step": step, "deliberate": ["update"]})
