"""PyTorch's optimizers, clips, schedulers and loss scalers, read and replayed."""

import pytest
from torch_loops import batches, net, stepper, train

from conformance import compare, record
from conformance.steps.recording.stored import open_recording

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim


OPTIMIZERS = {
    "sgd": lambda p, k: optim.SGD(p, 0.1 * k, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "adam": lambda p, k: optim.Adam(p, 0.01 * k, amsgrad=True, weight_decay=0.01),
    "decoupled adam": lambda p, k: optim.Adam(p, 0.01 * k, weight_decay=0.1, decoupled_weight_decay=True),
    "fused adamw": lambda p, k: optim.AdamW(p, 0.01 * k, fused=True, maximize=True),
    "adamax": lambda p, k: optim.Adamax(p, 0.01 * k),
    "nadam": lambda p, k: optim.NAdam(p, 0.01 * k),
    "radam": lambda p, k: optim.RAdam(p, 0.01 * k),
    "adagrad": lambda p, k: optim.Adagrad(p, 0.1 * k, lr_decay=0.1, initial_accumulator_value=0.1),
    "adadelta": lambda p, k: optim.Adadelta(p, k),
    "rmsprop": lambda p, k: optim.RMSprop(p, 0.01 * k, momentum=0.5, centered=True),
    "adafactor": lambda p, k: optim.Adafactor(p, 0.01 * k),
    "muon": lambda p, k: optim.Muon(
        [each for each in p if each.ndim == 2], 0.01 * k**60
    ),  # bf16 hides a small error
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_settings_are_read_and_a_wrong_rate_fails(ref, port, make):
    train(ref, make=lambda p: make(p, 1))
    verdict = compare(ref, train(port, make=lambda p: make(p, 1.02)))
    assert (verdict.status, verdict.stage) == ("fail", "update")
    assert any(".lr is" in cause for cause in verdict.diagnosis)


@pytest.mark.parametrize("name", ["adafactor", "nadam"])
def test_slots_that_are_factored_or_scalar_are_replayed(ref, port, name):
    def run(folder, k):
        model = net()
        optimizer = OPTIMIZERS[name](model.parameters(), 1)
        step = stepper(model, optimizer)
        step(*batches()[0])
        optimizer.param_groups[0]["lr"] *= k
        with record(folder, model, optimizer) as recording:
            recording.step(loss=step(*batches()[1]))
        return folder

    (cause,) = compare(run(ref, 1), run(port, 1.5)).diagnosis
    assert cause.endswith(".lr is 0.015 instead of 0.01")


def test_a_run_recorded_midway_is_replayed_from_its_slots(ref, port):
    train(ref, warm=3)
    verdict = compare(ref, train(port, make=lambda p: optim.AdamW(p, foreach=True), warm=3))
    assert verdict.ok
    model = net()
    step = stepper(model, optim.AdamW(model.parameters()))
    for batch in batches():
        step(*batch)
    verdict = compare(ref, train(port, model))  # the weights were carried over, and the moments lost
    assert (verdict.status, verdict.stage) == ("fail", "update")


def test_clipping(ref, port):
    train(ref, loop={"clip": 0.1}, settings={"clip_norm": 0.1})
    assert compare(ref, train(port)).diagnosis == ("no-clipping: gradients are not clipped",)
    assert compare(ref, train(port, loop={"clip": 0.2})).diagnosis == ("clip_norm is 0.2 instead of 0.1",)
    verdict = compare(train(ref, loop={"clip": 0.1}), train(port))
    assert verdict.status == "inconclusive"
    assert verdict.diagnosis == ("in the reference itself, clip_norm is 0.1 instead of none",)


def test_frozen_parameters_must_stay(ref, port):
    frozen = net()
    frozen[0].requires_grad_(False)
    verdict = compare(train(ref, frozen), train(port))
    assert {row.tensor for row in verdict.rows if not row.ok} == {"0.weight", "0.bias"}
    assert compare(port, ref).diagnosis == ("no gradient reaches 0.weight",)


def test_a_loss_scale_is_divided_out(ref, port):
    model, scaler = net(), torch.amp.GradScaler("cpu", growth_interval=1)
    optimizer = optim.AdamW(model.parameters(), foreach=True)
    with record(port, model, optimizer, settings={"loss_scale": lambda _: scaler.get_scale()}) as run:
        for x, y in batches():
            loss = (model(x) - y).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.step(loss=loss)
    compare(port, train(ref, make=lambda p: optim.AdamW(p, fused=True))).assert_ok()


def scaled(folder, overflows, *, lr=1e-3, otherwise=1, **options):
    model, scaler = net(), torch.amp.GradScaler("cpu")
    optimizer = optim.AdamW(model.parameters(), lr, **options)
    with record(folder, model, optimizer, settings={"loss_scale": lambda _: scaler.get_scale()}) as run:
        for number, (x, y) in enumerate(batches(), start=1):
            loss = (model(x) - y).square().mean()
            scaler.scale(loss * (1e38 if number in overflows else otherwise)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.step(loss=loss)
    assert scaler.get_scale() == 2 ** (16 - len(overflows))
    return folder


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("number", [1, 2])
def test_a_step_that_the_scaler_skips(ref, port, fused, number):
    same = compare(scaled(ref, [number], fused=fused), scaled(port, [number], fused=fused))
    same.assert_ok()
    assert f"not tested: the gradients that overflowed in step {number}" in same.summary()
    # Whether these two round alike, and so reach that step with equal weights, depends on the CPU.
    compare(ref, scaled(port, [number], fused=not fused)).assert_ok()
    assert compare(ref, scaled(port, [number], lr=3e-3)).diagnosis == ("AdamW.lr is 0.003 instead of 0.001",)


@pytest.mark.parametrize(
    ("ours", "theirs", "status"), [([1, 2, 3], [1, 2, 3], "inconclusive"), ([2], [], "fail")]
)
def test_overflows_in_every_step_or_on_one_side_are_no_pass(ref, port, ours, theirs, status):
    assert compare(scaled(ref, ours), scaled(port, theirs)).status == status


def test_zero_gradients_after_a_skipped_step_are_no_evidence(ref, port):
    result = compare(scaled(ref, [1], otherwise=0), scaled(port, [1], otherwise=0))
    assert result.status == "inconclusive"
    assert "zero in the reference" in result.summary()


def test_complex_parameters_are_replayed_as_pairs(ref, port):
    def run(folder, lr):
        torch.manual_seed(0)
        model = nn.Linear(9, 3, dtype=torch.complex64)
        optimizer = optim.Adam(model.parameters(), lr)
        with record(folder, model, optimizer) as recording:
            (loss := model(torch.randn(4, 9, dtype=torch.complex64)).abs().mean()).backward()
            optimizer.step()
            recording.step(loss=loss)
        return folder

    assert compare(run(ref, 0.01), run(port, 0.03)).diagnosis == ("Adam.lr is 0.03 instead of 0.01",)


def test_a_stated_clip_is_checked_under_an_optimizer_that_the_cases_lack(ref, port):
    class Signs(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})

        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param -= 0.01 * param.grad.sign()

    train(port, make=Signs)
    assert compare(train(ref, make=Signs, settings={"clip_norm": 0.1}), port).status == "inconclusive"
    assert compare(train(ref, make=Signs, settings={"clip_norm": 0.1}, loop={"clip": 0.1}), port).ok


def test_adafactor_in_bf16_has_the_eps_of_its_dtype(ref, port):
    def run(folder, lr):
        model = nn.Linear(9, 3).bfloat16()
        model.load_state_dict(
            {name: x[:3, ..., :9] if x.ndim > 1 else x[:3] for name, x in net()[0].state_dict().items()}
        )
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
        return train(folder, model, lambda params: optim.Adafactor(params, lr))

    assert open_recording(run(ref, 0.05)).steps[0].notes.settings.groups[0].optimizer.eps1 == 2**-7
    assert compare(ref, run(port, 0.5)).status == "fail"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"eps": 1e-4}, "AdamW.eps is 0.0001 instead of 1e-08"),
        (
            {"eps": 1e-4, "weight_decay": 0.5},
            "AdamW.eps is 0.0001 instead of 1e-08; AdamW.weight_decay is 0.5 instead of 0.01",
        ),
    ],
)
def test_a_clip_that_was_seen_to_be_right_is_not_blamed(ref, port, changes, cause):
    options = {"loop": {"clip": 0.01}, "settings": {"clip_norm": 0.01}}
    train(port, make=lambda params: optim.AdamW(params, **changes), **options)
    assert compare(train(ref, **options), port).diagnosis == (cause,)


@pytest.mark.parametrize("warms_up", [False, True])
def test_a_scheduler_that_is_never_stepped_is_named(ref, port, warms_up):
    for folder in (ref, port):
        model = net()
        optimizer = optim.AdamW(model.parameters())
        schedule = optim.lr_scheduler.LinearLR(optimizer, *((0.1, 1) if warms_up else (1, 0.1)))
        step = stepper(model, optimizer, schedule=schedule if folder is ref else None)
        with record(folder, model, optimizer) as run:
            for batch in batches():
                run.step(loss=step(*batch))
    assert "is the scheduler's step() missing?" in compare(ref, port).diagnosis[-1]
