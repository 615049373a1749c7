"""A user's optimizer in place of PyTorch's."""

from dataclasses import replace
from functools import partial

import pytest
from components import assert_pass, result_of

from conformance import spec
from conformance.adapter import InputError
from conformance.adapters.torch import Stored, swap
from conformance.runner.case_files import load_cases
from conformance.runner.components import cases_for

torch = pytest.importorskip("torch")


class Moments(torch.optim.Optimizer):
    """AdamW with names of its own, a count in the group, and a state that `pack` and `unpack` convert."""

    def __init__(self, params, lr, betas, eps, weight_decay, pack=torch.clone, unpack=torch.clone, slip=1.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "decay": weight_decay, "t": 0})
        self.pack, self.unpack, self.slip = pack, unpack, slip

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["t"] += 1
            (beta1, beta2), t = group["betas"], group["t"]
            for w in (w for w in group["params"] if w.grad is not None):
                state = self.state[w]
                m, v = (self.unpack(state[key]) if state else torch.zeros_like(w) for key in "mv")
                m, v = m.lerp(w.grad, 1 - beta1), v.lerp(w.grad.square(), 1 - beta2)
                state.update(m=self.pack(m), v=self.pack(v))
                direction = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
                w.mul_(1 - group["lr"] * group["decay"]).sub_(direction, alpha=group["lr"] * self.slip)


def own_adamw(options=None, **stored):
    state = {"step": "t", "exp_avg": Stored("m", **stored), "exp_avg_sq": Stored("v", **stored)}
    return swap(spec.AdamW, partial(Moments, **options or {}), state=state)


LOOP = ("params/groups-scheduled-adamw", "params/unused-adamw", "resume/adamw", "scaler/adamw/mlp")


def test_an_optimizer_with_names_of_its_own_passes_in_every_kind_of_loop():
    assert_pass(own_adamw(), "adamw/mlp", "adamw/fresh", "adamw/late", "wide/adamw/betas", *LOOP)


def test_a_rate_that_is_a_thousandth_off_is_named():
    result = result_of(own_adamw({"slip": 1.001}), "adamw/no-decay")
    assert (result.status, result.diagnosis) == ("fail", ("AdamW.lr is 0.01001 instead of 0.01",))


def test_a_setting_that_it_does_not_take_is_unsupported():
    result = result_of(own_adamw(), "adamw/amsgrad")
    assert (result.status, result.message) == ("unsupported", "Moments takes no amsgrad")


def test_only_the_cases_with_the_optimizer_run_and_the_small_ones_also_wide():
    cases = cases_for(own_adamw(), load_cases()).cases
    assert {type(case.optimizer) for case in cases.values()} == {spec.AdamW}
    assert max(map(max, cases["wide/adamw/mlp"].trainable().values())) == 1024


THRICE = {"pack": lambda x: x * 3, "unpack": lambda x: x / 3}
IN_BF16 = {"pack": lambda x: x.bfloat16(), "unpack": lambda x: x.float()}


def test_a_slot_in_another_scale_passes_once_it_is_declared():
    assert_pass(own_adamw(THRICE, encode=lambda x: x * 3, decode=lambda x: x / 3), "adamw/mlp", "adamw/fresh")
    undeclared = result_of(own_adamw(THRICE), "adamw/fresh")
    assert undeclared.status == "fail"
    assert "exp_avg is 3 times the spec's" in undeclared.contract[0]


def test_a_slot_in_bf16_passes_only_if_it_is_declared_and_then_still_shows_a_wrong_rate():
    assert_pass(own_adamw(IN_BF16, dtype="bfloat16"), "adamw/mlp", "wide/adamw/fresh", "resume/adamw")
    undeclared = result_of(own_adamw(IN_BF16), "adamw/mlp")
    assert (undeclared.status, "is kept in bfloat16" in undeclared.contract[0]) == ("fail", True)
    assert result_of(own_adamw(IN_BF16 | {"slip": 1.2}, dtype="bfloat16"), "adamw/mlp").status == "fail"


def test_float32_moments_that_a_resume_rounds_to_the_weights_bf16_fail():
    adapter = own_adamw({"pack": lambda x: x.float() * 1.001, "unpack": lambda x: x.bfloat16()})
    assert_pass(adapter, "bf16-weights/adamw")
    assert result_of(adapter, "resumed/bf16-weights/adamw").stage == "setup"


def test_a_format_that_is_declared_and_never_used_is_no_pass():
    assert result_of(own_adamw(dtype="bfloat16"), "adamw/mlp").status == "inconclusive"
    assert result_of(own_adamw(bits=8), "wide/adamw/mlp").status == "inconclusive"
    assert result_of(own_adamw(bits=8), "adamw/mlp").status == "unsupported"


class Quantised(torch.optim.Optimizer):
    """SGD whose momentum is kept as codes of 8 bits, with the scale under a key of its own."""

    def __init__(self, params, lr, momentum, levels=127, slip=1.0):
        super().__init__(params, {"lr": lr, "momentum": momentum})
        self.levels, self.slip = levels, slip

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                state = self.state[w]
                b = group["momentum"] * decoded(state["codes"], state) + w.grad if state else w.grad
                state["codes"] = encoded(b, state, self.levels)
                w.sub_(b, alpha=group["lr"] * self.slip)


def encoded(x, state, levels=127):
    state["scale"] = x.abs().max() / levels
    return (x / state["scale"]).round().to(torch.int8)


def decoded(codes, state):
    return codes * state["scale"]


def quantised_sgd(**options):
    state = {"momentum_buffer": Stored("codes", decoded, encoded, bits=8)}
    return swap(spec.SGD, partial(Quantised, **options), state=state)


def test_a_quantised_slot_is_held_to_its_bits_and_the_weights_to_float32():
    assert_pass(
        quantised_sgd(),
        "sgd/momentum",
        "wide/sgd/momentum",
        "wide/sgd/momentum-fresh",
        "scaler/sgd/non-finite-after-unscaling",
    )
    coarse = result_of(quantised_sgd(levels=15), "wide/sgd/momentum")
    assert (coarse.status, coarse.failures[0].tensor.split("/")[0]) == ("fail", "slot")
    slipped = result_of(quantised_sgd(slip=1.001), "wide/sgd/momentum")
    assert slipped.diagnosis == ("SGD.lr is 0.1001 instead of 0.1",)


@pytest.mark.parametrize(("within", "status"), [(0.5, "known"), (0.02, "fail")])
def test_a_known_bug_can_describe_what_a_quantiser_loses(tmp_path, within, status):
    bug = f'[[bug]]\nname = "coarse"\nsummary = ""\ntensors = ["slot/*"]\nwithin = {within}'
    (tmp_path / "known.toml").write_text(bug)
    coarse = {"momentum_buffer": Stored("codes", decoded, lambda x, state: encoded(x, state, 15), bits=8)}
    adapter = replace(swap(spec.SGD, Quantised, state=coarse), declarations=tmp_path / "known.toml")
    assert result_of(adapter, "sgd/momentum").status == status


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (swap(spec.SGD, Quantised), "keeps no momentum_buffer in its state, which has scale, codes"),
        (swap(spec.SGD, Quantised, state={"momentum_buffer": "codes"}), "keeps codes quantised"),
        (swap(spec.SGD, lambda params, rate: None), "asks for rate, which is none of lr, maximize"),
        (swap(spec.SGD, lambda params, lr, momentum: None), "has to take parameters and give"),
    ],
    ids=["other name", "undeclared codes", "unknown setting", "no optimizer"],
)
def test_a_component_that_does_not_fit_is_bad_input(adapter, message):
    with pytest.raises(InputError, match=message):
        result_of(adapter, "sgd/momentum")


def muon_without_decay(params, lr, momentum, ns_steps, weight_decay):
    return torch.optim.Muon(params, lr, 0.0, momentum, ns_steps=ns_steps)


@pytest.mark.parametrize("case", ["muon/mlp", "muon/one-iteration"])
def test_a_dropped_weight_decay_in_muon_is_named(case):
    result = result_of(swap(spec.Muon, muon_without_decay), case)
    assert "Muon.weight_decay is 0 instead of 0.1" in result.diagnosis


def test_it_is_named_beside_a_momentum_that_is_kept_as_a_sum_and_not_declared():
    def summing(params, lr, momentum, ns_steps, weight_decay):
        def rescale(factor, *_):
            for state in optimizer.state.values():
                state["momentum_buffer"].mul_(factor)

        optimizer = muon_without_decay(params, lr, momentum, ns_steps, weight_decay)
        optimizer.register_step_pre_hook(partial(rescale, 1 - momentum))
        optimizer.register_step_post_hook(partial(rescale, 1 / (1 - momentum)))
        return optimizer

    (cause,) = result_of(swap(spec.Muon, summing), "muon/one-iteration").diagnosis
    assert cause.startswith("muon-momentum-summed")
    assert cause.endswith("and Muon.weight_decay is 0 instead of 0.1")


class TooFar(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.add_(weight.grad, alpha=-1.3 * group["lr"])


def test_many_ids_with_few_repeats_do_not_excuse_a_wrong_step_as_a_long_sum():
    model, data = (spec.Embedding("table", 5, 7, sparse=True),), spec.Data((8, 16))
    case = spec.Case(
        name="ids", model=model, data=data, loss=spec.MSE(), optimizer=spec.SGD(lr=1.0), precision="fp16"
    )
    result = result_of(swap(spec.SGD, TooFar), case)
    assert (result.status, result.stage) == ("fail", "update")
