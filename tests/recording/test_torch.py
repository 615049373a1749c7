"""Recording PyTorch, as its users write their loops."""

import copy

import pytest

from conformance import compare, record, snapshot, verify_synced
from conformance.errors import InputError
from conformance.recording.stored import open_recording

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim


def net(dropout=0.0, eps=1e-5):
    torch.manual_seed(0)
    layers = nn.Linear(9, 17), nn.BatchNorm1d(17, eps), nn.Tanh(), nn.Dropout(dropout), nn.Linear(17, 3)
    return nn.Sequential(*layers)


def batches(count=3):
    generator = torch.Generator().manual_seed(1)
    return [
        (torch.randn(16, 9, generator=generator), torch.randn(16, 3, generator=generator))
        for _ in range(count)
    ]


def stepper(model, optimizer, *, clip=None, parts=1, schedule=None):
    def step(x, y):
        total = 0
        for part, target in zip(x.chunk(parts), y.chunk(parts), strict=True):
            loss = (model(part).float() - target).square().mean() / parts
            loss.backward()
            total += loss.item()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        return total

    return step


def train(folder, model=None, make=optim.AdamW, *, float64=False, warm=0, loop=None, **options):
    model = model or net()
    optimizer = make(model.parameters())
    step = stepper(model, optimizer, **loop or {})
    for batch in batches(warm):
        step(*batch)
    with record(folder, model, optimizer, **options) as run:
        if float64:
            run.float64(step, *batches()[0])
        for batch in batches():
            run.step(loss=step(*batch), batch=batch)
    return folder


def test_training_is_bit_identical_and_no_hook_stays(ref):
    def run(recorded):
        model = net(dropout=0.3)
        optimizer = optim.AdamW(model.parameters())
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = stepper(model, optimizer, clip=0.1, parts=2, schedule=schedule)
        if not recorded:
            return model, [step(*batch) for batch in batches()]
        with record(ref, model, optimizer, settings={"clip_norm": 0.1}, activations=True) as recording:
            recording.float64(step, *batches()[0])
            losses = []
            for batch in batches():
                losses.append(step(*batch))
                recording.step(loss=losses[-1])
        assert not optimizer._optimizer_step_pre_hooks
        return model, losses

    (plain, losses), (watched, watched_losses) = run(False), run(True)
    assert losses == watched_losses
    verify_synced(snapshot(plain), watched).assert_ok()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in watched.modules())
    assert not any(param._post_accumulate_grad_hooks for param in watched.parameters())


def test_float64_stops_at_an_optimizer_that_the_recording_was_not_given(ref):
    model = net()
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = stepper(model, optimizer, schedule=schedule)
    with record(ref, model) as run:
        run.float64(step, *batches()[0])
        assert schedule.last_epoch == 0
        run.step(loss=step(*batches()[0]))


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


def test_accumulation_agrees_with_one_batch(ref, port):
    def plain():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(9, 17), nn.Tanh(), nn.Linear(17, 3))

    train(ref, plain(), float64=True, loop={"clip": 0.1}, settings={"clip_norm": 0.1})
    verdict = compare(ref, train(port, plain(), loop={"clip": 0.1, "parts": 4}))
    assert (verdict.status, verdict.strength) == ("pass", "float64 reference")
    assert any(row.score for row in verdict.rows)  # the update was replayed


def test_clipping(ref, port):
    train(ref, loop={"clip": 0.1}, settings={"clip_norm": 0.1})
    assert compare(ref, train(port)).diagnosis == ("no-clipping: gradients are not clipped",)
    assert compare(ref, train(port, loop={"clip": 0.2})).diagnosis == ("clip_norm is 0.2 instead of 0.1",)
    verdict = compare(train(ref, loop={"clip": 0.1}), train(port))
    assert verdict.status == "inconclusive"
    assert verdict.diagnosis == ("in the reference itself, clip_norm is 0.1 instead of none",)


def test_float64_sees_through_a_cast_and_finds_the_layer_and_its_eps(ref, port):
    train(ref, float64=True, activations=True)
    verdict = compare(ref, train(port, net(eps=2e-5), float64=True, activations=True))
    assert (verdict.status, verdict.stage, verdict.strength) == ("fail", "forward", "float64 pair")
    assert verdict.layer == "1 (BatchNorm1d); the last that agrees is 0"
    assert verdict.diagnosis == ("BatchNorm.eps is 2e-05 instead of 1e-05 (in 1)",)


def test_live_dropout(ref, port):
    verdict = compare(train(ref), train(port, net(dropout=0.5)))
    assert (verdict.status, verdict.diagnosis) == ("fail", ("dropout is live in the candidate only: 3",))
    verdict = compare(port, ref)
    assert (verdict.status, verdict.diagnosis) == ("inconclusive", ("dropout is live in the reference: 3",))
    assert compare(train(ref, net(dropout=0.5)), port).ok  # the same seed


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


def in_bf16(how):
    model = net()
    if how == "weights":
        model[4].bfloat16().register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    else:  # inside the model, as Accelerate and Trainer put it
        forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        model.forward = torch.compile(forward, backend="eager") if how == "compiled" else forward
        model.register_forward_hook(lambda *arguments: arguments[2].float(), prepend=True)
    return model


@pytest.mark.parametrize("how", ["autocast", "compiled", "weights"])
def test_a_drop_in_precision_is_a_difference_unless_it_is_stated(ref, port, how):
    verdict = compare(train(ref), train(port, in_bf16(how)))
    assert (verdict.status, verdict.stage) == ("fail", "setup")
    assert 'state "precision": "bfloat16"' in verdict.diagnosis[0]
    verdict = compare(ref, train(port, in_bf16(how), settings={"precision": "bfloat16"}))
    verdict.assert_ok()
    assert max(row.gap or 0 for row in verdict.rows) > 1e-3
    compare(train(ref, settings={"precision": "bf16"}), train(port, in_bf16(how))).assert_ok()
    compare(port, train(ref)).assert_ok()


class OffIn(nn.Module):
    """Its backward pass is wrong in one dtype, where it gives some features too much."""

    def __init__(self, dtype, by):
        super().__init__()
        self.dtype, self.by = dtype, by

    def forward(self, x):
        if x.dtype == self.dtype:
            x.register_hook(lambda g: g * (1 + self.by * torch.arange(17).cos()).to(g.dtype))
        return x.tanh()


@pytest.mark.parametrize(
    ("dtype", "by", "status"),
    [(torch.bfloat16, 0, "pass"), (torch.bfloat16, 0.4, "fail"), (torch.float32, 0.02, "inconclusive")],
)
def test_float64_hides_no_fault_of_the_real_dtype(ref, port, dtype, by, status):
    for folder, error in {ref: 0, port: by}.items():
        model = net()
        model[1], model[2] = nn.Identity(), OffIn(dtype, error)
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16, cache_enabled=False):
            train(folder, model, float64=True)
    verdict = compare(ref, port)
    assert (verdict.status, verdict.strength) == (status, "float64 pair")
    assert verdict.ok or "depends on the dtype" in verdict.summary()


def test_float64_settles_a_kink(ref, port):
    """One input of the ReLU is 1e-9. Added in one order it is zero, and in the other it is not."""

    class Kinked(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            at = torch.zeros_like(h).index_put_((torch.tensor(0), torch.tensor(0)), torch.tensor(1.0))
            return (h * (1 - at) + at * (h - h.detach()) + at * self.tiny(torch.ones(()))).relu()

    for folder, tiny in {ref: lambda one: one + 1e-9 - one, port: lambda one: one - one + 1e-9}.items():
        torch.manual_seed(0)
        model = nn.Sequential(Kinked(9, 64), nn.Linear(64, 3))
        model[0].tiny = tiny
        train(folder, model, lambda params: optim.SGD(params, 1e-3), float64=True)
    verdict = compare(port, ref)
    assert all(row.ok for row in verdict.rows if row.step == 1)
    assert "it is near one" in verdict.summary()


@pytest.mark.parametrize("float64", [False, True])
@pytest.mark.parametrize(
    ("spoil", "without_float64"),
    [
        (torch.clone, "pass"),
        (torch.neg, "fail"),
        (torch.fliplr, "inconclusive"),
        (torch.zeros_like, "fail"),
    ],
)
def test_a_gradient_behind_a_layer_scale_is_judged_by_its_own_size(
    ref, port, spoil, without_float64, float64
):
    class Scaled(nn.Module):
        def __init__(self, spoil):
            super().__init__()
            self.trunk, self.branch, self.spoil = net(), nn.Linear(9, 3), spoil

        def forward(self, x):
            (y := self.branch(x)).register_hook(self.spoil)
            return self.trunk(x) + 1e-6 * y

    verdict = compare(train(ref, Scaled(torch.clone), float64=float64), train(port, Scaled(spoil)))
    assert verdict.status == ("fail" if float64 and spoil is not torch.clone else without_float64)
    assert {row.tensor for row in verdict.rows if not row.ok} <= {"branch.weight", "branch.bias"}


def test_gradients_that_are_never_cleared_fail_at_the_second_step(ref, port):
    def forgetful(params):
        optimizer = optim.AdamW(params, fused=True)
        optimizer.zero_grad = lambda: None
        return optimizer

    verdict = compare(train(ref), train(port, make=forgetful))
    assert (verdict.status, verdict.stage) == ("fail", "gradient")
    assert {row.step for row in verdict.rows if not row.ok} == {2}
    assert "is zero_grad missing" in verdict.diagnosis[0]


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


def test_a_gans_discriminator_has_the_gradient_that_its_optimizer_got(ref, port):
    for folder in (ref, port):
        gan = nn.ModuleDict({"g": net(), "d": nn.Linear(3, 1)})
        optimizers = {name: optim.SGD(part.parameters(), 0.1) for name, part in gan.items()}
        with record(folder, gan, settings={"optimizer": "sgd", "lr": 0.1}) as run:
            for x, y in batches():
                gan.zero_grad()
                fake = gan.g(x)
                (gan.d(fake.detach()) - gan.d(y)).tanh().mean().backward()
                optimizers["d"].step()
                gan.d.requires_grad_(folder is ref)
                (loss := gan.d(fake).square().mean()).backward()
                gan.d.requires_grad_(True)
                optimizers["g"].step()
                run.step(loss=loss)
    compare(ref, port).assert_ok()


def test_a_layer_that_is_thawed_later_has_its_gradient_taken_before_the_clip(ref, port):
    for folder in (ref, port):
        (model := net())[0].requires_grad_(False)
        optimizer = optim.AdamW(model.parameters())
        with record(folder, model, optimizer, settings={"clip_norm": 0.1}) as run:
            assert not model[0].weight.requires_grad
            for batch in batches():
                run.step(loss=stepper(model, optimizer, clip=0.1)(*batch))
                model.requires_grad_(True)
    compare(ref, port).assert_ok()


def test_a_parameter_that_only_the_optimizer_holds_is_judged(ref, port):
    def run(folder, rate):
        model, weight = net(), torch.tensor(0.5, requires_grad=True)
        optimizer = optim.AdamW([{"params": model.parameters()}, {"params": [weight], "lr": rate}])
        step = stepper(lambda x: model(x) * weight, optimizer)
        with record(folder, model, optimizer) as recording:
            recording.float64(step, *batches()[0])
            recording.step(loss=step(*batches()[0]))
        return folder

    compare(run(ref, 0.1), run(port, 0.1)).assert_ok()
    assert [row.tensor for row in compare(ref, run(port, 0)).rows if not row.ok] == ["optimizer.0"]


@pytest.mark.parametrize(
    ("spoil", "wrong"),
    [
        (lambda model: None, set()),
        (lambda model: model(torch.randn(8, 9) * 9), {"running_mean", "running_var", "num_batches_tracked"}),
        (lambda model: setattr(model[1], "momentum", 0.0), {"running_mean", "running_var"}),
    ],
    ids=["nothing", "validation in training mode", "statistics that stop"],
)
def test_buffers_are_judged_after_the_bits_have_parted(ref, port, spoil, wrong):
    model = net()
    optimizer = optim.AdamW(model.parameters(), fused=True)
    with record(port, model, optimizer) as run:
        for x, y in batches():
            run.step(loss=stepper(model, optimizer)(x.flip(0), y.flip(0)))
            with torch.no_grad():
                spoil(model)
    assert {row.tensor.removeprefix("1.") for row in compare(train(ref), port).rows if not row.ok} == wrong


def test_gradients_are_taken_after_ddp_reduces_them(ref, port):
    def halve(_, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        model = nn.parallel.DistributedDataParallel(net())
        model.register_comm_hook(None, halve)
        train(port, model)
    finally:
        torch.distributed.destroy_process_group()
    assert compare(train(ref), port).diagnosis == ("every gradient is 0.5 times the reference's",)


def test_misuse(ref):
    model = net()
    optimizer = optim.AdamW(model.parameters())
    with pytest.raises(InputError, match="none of the model's"), record(ref, copy.deepcopy(model), optimizer):
        pass
    with pytest.raises(InputError, match="a list is not one optimizer"), record(ref, model, [optimizer]):
        pass
    with record(ref, model, optimizer) as run:
        with pytest.raises(InputError, match="no backward pass"):
            run.float64(lambda: None)
        losses = [stepper(model, optimizer)(*batch) for batch in batches(2)]
        with pytest.raises(InputError, match="stepped 2 times"):
            run.step(loss=losses[0])
        run.step(loss=stepper(model, optimizer)(*batches()[0]))
        with pytest.raises(InputError, match="before the first step"):
            run.float64(lambda: None)


class Tied(nn.Module):
    def __init__(self, *, detached=False, over_padding=False, tanh=False, bias_shape=(7,)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.act = nn.Embedding(31, 7), nn.GELU("tanh" if tanh else "none")
        self.bias, self.head = nn.Parameter(torch.randn(bias_shape)), nn.Linear(7, 31, bias=False)
        self.head.weight = self.embed.weight
        self.detached, self.over_padding = detached, over_padding

    def forward(self, tokens, labels):
        weight = self.head.weight.detach() if self.detached else self.head.weight
        logits = self.act(self.embed(tokens) + self.bias) @ weight.T
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        return losses.mean() if self.over_padding else losses.sum() / (labels >= 0).sum()


def train_tied(folder, model):
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer, batch = optim.AdamW(groups), (torch.tensor([3, 1, 4, 1]), torch.tensor([1, 4, 1, -100]))
    with record(folder, model, optimizer, activations=True) as run:
        (loss := model(*batch)).backward()
        optimizer.step()
        run.step(loss=loss, batch=batch)
    return folder


@pytest.mark.parametrize(
    ("mistake", "stage", "cause"),
    [
        ({"detached": True}, "gradient", "tied-weight-detached"),
        ({"over_padding": True}, "forward", "are 3/4 times the reference's"),
        ({"tanh": True}, "forward", "gelu-tanh"),
        ({"bias_shape": (1, 7)}, "update", "a decay mask by ndim"),
    ],
)
def test_a_language_models_mistakes_are_named(ref, port, mistake, stage, cause):
    verdict = compare(train_tied(ref, Tied().double()), train_tied(port, Tied(**mistake).double()))
    assert (verdict.status, verdict.stage) == ("fail", stage)
    assert cause in verdict.diagnosis[-1]
