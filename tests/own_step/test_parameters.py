"""Everything trainable is trained, and nothing else moves."""

import copy

from own_steps import Applying, F, adamw, classified, mlp, nn, torch, training
from verdicts import assert_right, assert_wrong, declared_as_noted, each_of


class Gated(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.body, self.gate, self.combine = mlp(), nn.Linear(6, 1), combine

    def forward(self, x):
        return self.combine(self.body(x), self.gate(x))


class Experts(nn.Module):
    """The last expert is never chosen."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(6, 3), nn.ModuleList(mlp() for _ in range(3))
        self.router.bias.data[2] = -9

    def forward(self, x):
        weight, chosen = self.router(x).softmax(1).topk(1)
        mixed = x.new_zeros(len(x), 4)
        for number in chosen.unique().tolist():
            rows = chosen[:, 0] == number
            mixed[rows] = weight[rows] * self.experts[number](x[rows])
        return mixed


class LowRank(nn.Module):
    def __init__(self, zeros):
        super().__init__()
        self.base = nn.Linear(6, 4).requires_grad_(False)
        self.down, self.up = nn.Linear(6, 2, bias=False), nn.Linear(2, 4, bias=False)
        for name in zeros:
            nn.init.zeros_(getattr(self, name).weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Widened(nn.Module):
    def __init__(self):
        super().__init__()
        self.extra = nn.Parameter(torch.empty(8, 0))

    def forward(self, x):
        return torch.cat([x, x @ self.extra], 1)


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = [nn.Linear(6, 6)], mlp()

    def forward(self, x):
        return self.head(self.layers[0](x))


def with_new_head(run):
    run["model"][-1] = nn.Linear(8, 4)


def frozen_norm(is_training):
    return lambda: mlp(nn.BatchNorm1d(8).requires_grad_(False).train(is_training), nn.GELU())


@torch.no_grad()
def average(run):
    for mean, param in zip(run["average"].parameters(), run["model"].parameters(), strict=True):
        mean.mul_(0.9).add_(param, alpha=0.1)


def averaged(make):
    return training("zero backward step", average, parts={"average": lambda run: make(run["model"])})


def aliased(model):
    twin = copy.deepcopy(model).requires_grad_(False)
    twin.load_state_dict(model.state_dict(), assign=True)
    return twin


def distilled(run, batch):
    with torch.no_grad():
        target = run["teacher"](batch[0]).softmax(1)
    return F.cross_entropy(run["model"](batch[0]), target)


def first_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def freeze_late(run):
    run["model"](torch.ones(1, 6)).sum().backward()
    run["optimizer"].step()
    run["model"][0].requires_grad_(False)


def shrink(run):
    for param in run["model"].parameters():
        param.data.mul_(0.99)


def tempered(optimized):
    def loss(run, batch):
        return F.cross_entropy(run["model"](batch[0]) * run["scale"], batch[1])

    def scale(run):
        value = torch.tensor(1.5, requires_grad=True)
        if optimized:
            run["optimizer"].add_param_group({"params": [value]})
        return value

    return training(loss=loss, parts={"scale": scale})


UNUSED = training(model=lambda: Gated(lambda body, _: body))
WRONG = {
    "layer left out": (training(optimizer=lambda model: adamw(model[0])), "no optimizer holds 2.weight"),
    "layer replaced after the optimizer was made": (
        training(parts={"_": with_new_head}),
        "no optimizer holds",
    ),
    "optimizer of a copy": (training(optimizer=lambda x: adamw(copy.deepcopy(x))), "no optimizer holds"),
    "layers in a plain list": (training(model=Unregistered), "no optimizer holds .*layers"),
    "loose tensor left out": (tempered(False), "no optimizer holds scale"),
    "unused": (UNUSED, "no gradient reaches gate"),
    "softmax over one element": (training(model=lambda: Gated(lambda x, y: x * y.softmax(1))), "gate.* dead"),
    "shift that the softmax removes": (training(model=lambda: Gated(torch.add)), "gate.* dead"),
    "both factors start at zero": (training(model=lambda: LowRank(["down", "up"])), "down.* dead"),
    "behind a rounding": (
        training(model=lambda: mlp(Applying(lambda x: (9 * x).round()))),
        "0.weight.* dead",
    ),
    "frozen layer decays": (
        training("zero backward step", shrink, model=first_frozen),
        "changes 0.(bias|weight)",
    ),
    "frozen layer keeps a gradient": (
        training(lambda run: run["optimizer"].zero_grad(False), "backward step", parts={"_": freeze_late}),
        "frozen, but keep a gradient",
    ),
    "layer made in the forward pass": (
        training(model=lambda: mlp(Applying(lambda x: nn.Linear(8, 8)(x)))),
        "makes new parameters",
    ),
    "frozen BatchNorm drifts": (training(model=frozen_norm(True)), r"call eval\(\)"),
    "average shares the weights' memory": (averaged(aliased), "outside the optimizer|changes"),
}
RIGHT = {
    "gate": training(model=lambda: Gated(lambda body, gate: body * gate.sigmoid())),
    "bias before BatchNorm": training(model=lambda: mlp(nn.BatchNorm1d(8))),
    "LoRA": training(model=lambda: LowRank(["up"])),
    "idle expert": training(model=Experts),
    "frozen layer": training(model=first_frozen),
    "frozen BatchNorm": training(model=frozen_norm(False)),
    "empty layer": training(model=lambda: mlp(Widened())),
    "loose tensor": tempered(True),
    "average": averaged(copy.deepcopy),
    "teacher": training(loss=distilled, parts={"teacher": lambda _: mlp()}),
    "embedding with a largest norm": training(
        model=lambda: nn.Embedding(4, 4, max_norm=1), loss=lambda run, batch: classified(run, [batch[1]] * 2)
    ),
    "clamped weights": training(
        "zero backward step", lambda run: run["model"][0].weight.data.clamp_(-0.3, 0.3)
    ),
    "weight norm": training(model=lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))),
    "sparse embedding": training(
        model=lambda: nn.Embedding(4, 4, sparse=True),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1),
        loss=lambda run, batch: classified(run, (batch[1], batch[1])),
    ),
}


@each_of(WRONG)
def test_wrong(row):
    assert_wrong(*row)


@each_of(RIGHT)
def test_right(row):
    assert_right(row)


def test_a_parameter_can_be_declared():
    assert_right(UNUSED | {"deliberate": declared_as_noted(assert_wrong(UNUSED, "gate"))})
    assert_right(UNUSED | {"deliberate": ["gate"]})
