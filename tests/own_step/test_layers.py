"""The scores of a PyTorch step by layer, in running order."""

import pytest
from layer_scores import failing, first_wrong, names, scores
from own_steps import CLASSES, FEATURES, Applying, F, nn, sgd, torch, training
from verdicts import assert_right, assert_wrong, each_of

from conformance.steps.verifying import derivative
from conformance.steps.verifying.bench import Bench

RUNNING = ["stem", "offset", "lower", "norm", "upper", "head"]


class Scrambled(nn.Module):
    """Defined in another order than it runs."""

    def __init__(self, middle=torch.tanh):
        super().__init__()
        self.head, self.lower, self.upper = nn.Linear(8, CLASSES), nn.Linear(8, 8), nn.Linear(8, 8)
        self.middle, self.norm, self.stem = Applying(middle), nn.BatchNorm1d(8), nn.Linear(FEATURES, 8)
        self.offset = nn.Parameter(torch.randn(8))

    def forward(self, x):
        x = self.norm(self.lower(torch.tanh(self.stem(x) + self.offset)))
        return self.head(torch.tanh(self.upper(self.middle(x))))


def with_backward(factor):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - ctx.saved_tensors[0].tanh() ** 2) * factor(grad)

    return Tanh.apply


def in_bf16(run, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(run["model"](batch[0]).float(), batch[1])


def test_a_right_step_lists_its_layers_as_they_run_and_none_fails():
    def penalised(run, batch):
        penalty = sum(each.square().sum() for each in run["model"].parameters()) / 1e3
        return F.cross_entropy(run["model"](batch[0]), batch[1]) + penalty

    result = assert_right(training(model=Scrambled, loss=penalised))
    assert (names(result), result.in_running_order, failing(result)) == (RUNNING, True, [])
    assert list(scores(result, "norm")) == ["gradient", "buffers", "update"]
    assert all(each.score is not None for layer in result.layers for each in layer.stages.values())


MIDDLES = {
    "detach": (lambda x: x.tanh() + x.detach(), {}, "derivative"),
    "custom backward": (with_backward(lambda _: 1.001), {}, "derivative"),
    "a path for bf16": (
        lambda x: x.tanh() if x.dtype != torch.bfloat16 else 4 * x.tanh().detach() - 3 * x.tanh(),
        {"loss": in_bf16},
        "precision",
    ),
    "a backward in bf16": (
        with_backward(lambda grad: -3 if grad.dtype == torch.bfloat16 else 1),
        {"loss": in_bf16},
        "precision",
    ),
    "not finite": (lambda x: torch.where(x > 0, x.sqrt(), x), {}, "finite"),
}


@each_of(MIDDLES)
def test_the_last_wrong_gradient_is_just_before_the_fault(row):
    middle, options, check = row
    result = assert_wrong(training(model=lambda: Scrambled(middle), **options), "")
    assert (result.stage, first_wrong(result), result.in_running_order) == ("gradient", "norm", True)
    assert scores(result, "norm")["gradient"].group == check
    assert result.layer in (None, "middle")


def deep():
    layers = [nn.Linear(FEATURES, FEATURES) for _ in range(19)]
    for each in layers:
        nn.init.orthogonal_(each.weight)
    return nn.Sequential(*layers[:12], Applying(lambda x: (x + x.detach()) / 2), *layers[12:])


def test_a_large_model_is_measured_in_groups_that_narrow_down_to_the_fault(monkeypatch):
    measured, measure = [], derivative._measure
    monkeypatch.setattr(derivative, "_SMALL", 0)
    monkeypatch.setattr(derivative, "_measure", lambda *given: measured.append(given) or measure(*given))
    result = assert_wrong(training(model=deep), "detach in 12")
    assert names(result) == ["0 to 3", "4 to 8", "9", "10", "11", "13 to 14", "15 to 19"]
    assert failing(result) == ["0 to 3", "4 to 8", "9", "10", "11"]
    assert len(measured) == 1 + 4 + 4


def test_a_parameter_in_no_optimizer_is_a_wrong_update_with_no_score():
    def all_but_upper(model):
        return torch.optim.SGD([x for name, x in model.named_parameters() if "upper" not in name], 0.1)

    arguments = training(
        lambda run: run["model"].zero_grad(), "backward step", model=Scrambled, optimizer=all_but_upper
    )
    result = assert_wrong(arguments, "no optimizer holds")
    assert failing(result) == failing(result, "update") == ["upper"]
    assert scores(result, "upper")["update"].score is None


class Leaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.words = nn.Linear(8, 11), nn.Embedding(11, 8)
        self.attention, self.lower = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 8)

    def forward(self, tokens):
        x = self.lower(self.words(tokens))
        return self.head(self.attention(x, x, x, need_weights=False)[0])


def test_a_leak_is_marked_at_the_layer_that_the_result_names():
    def next_token(run, tokens):
        return F.cross_entropy(run["model"](tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    arguments = training(
        model=Leaking, optimizer=sgd, loss=next_token, batch=lambda: torch.randint(11, (4, 7))
    )
    result = assert_wrong(arguments, "sees a later one")
    assert first_wrong(result) == result.layer == "attention"
    assert names(result) == ["words", "lower", "attention", "attention.out_proj", "head"]
    assert scores(result, "lower")["forward"].ok


def test_a_failure_that_has_no_layer_marks_none():
    result = assert_wrong(training("zero backward step clip", model=Scrambled), "clip")
    assert (names(result), failing(result)) == (RUNNING, [])
    assert names(result, "gradient") == []  # only that it repeats was seen


def test_no_step_is_taken_only_to_learn_the_order(monkeypatch):
    monkeypatch.setattr(Bench, "eager", property(lambda _: pytest.fail("surveyed")))
    result = assert_wrong(training(loss=lambda run, batch: run["model"](batch[0]).sum() / 0), "not finite")
    assert (result.layers, result.in_running_order) == ((), False)
