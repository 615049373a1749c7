"""Small training steps for `verify_step`, put together from parts."""

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

FEATURES, CLASSES = 6, 4


def mlp(*middle):
    return nn.Sequential(nn.Linear(FEATURES, 8), *middle or [nn.GELU()], nn.Linear(8, CLASSES))


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def examples(count=8):
    return torch.randn(count, FEATURES), torch.randint(CLASSES, (count,))


def classified(run, batch):
    return F.cross_entropy(run["model"](batch[0]), batch[1])


def adamw(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), 0.1, **options)


ACTIONS = {
    "zero": lambda run: run["optimizer"].zero_grad(),
    "step": lambda run: run["optimizer"].step(),
    "clip": lambda run: nn.utils.clip_grad_norm_(run["model"].parameters(), 0.05),
    "clamp": lambda run: nn.utils.clip_grad_value_(run["model"].parameters(), 0.01),
    "schedule": lambda run: run["scheduler"].step(),
    "unscale": lambda run: run["scaler"].unscale_(run["optimizer"]),
    "scaled_step": lambda run: run["scaler"].step(run["optimizer"]),
    "update": lambda run: run["scaler"].update(),
}


def training(*actions, model=mlp, optimizer=adamw, loss=classified, batch=examples, parts=None, **arguments):
    """`verify_step`'s arguments. An action is a function of the run, or names: "backward" or of ACTIONS.

    Each of `parts` is made from the run so far.
    """
    actions = actions or ["zero backward step"]
    actions = [x for each in actions for x in (each.split() if isinstance(each, str) else [each])]

    def build():
        torch.manual_seed(3)
        run = {"model": model()}
        run["optimizer"] = optimizer(run["model"])
        for name, make in (parts or {}).items():
            run[name] = make(run)
        return run

    def step(run, batch):
        for action in actions:
            if action == "backward":
                value = loss(run, batch)
                (run["scaler"].scale(value) if "scaler" in run else value).backward()
            else:
                ACTIONS.get(action, action)(run)
        return value.detach()

    torch.manual_seed(4)
    return {"build": build, "step": step, "batches": [batch() for _ in range(3)], **arguments}
