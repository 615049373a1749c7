"""PyTorch in 16 bits and in float64, and gradients near to rounding."""

import pytest
from torch_loops import batches, net, stepper, train

from conformance import compare, record

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim


def test_float64_stops_at_an_optimizer_that_the_recording_was_not_given(ref):
    model = net()
    optimizer = optim.AdamW(model.parameters())
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = stepper(model, optimizer, schedule=schedule)
    with record(ref, model) as run:
        run.float64(step, *batches()[0])
        assert schedule.last_epoch == 0
        run.step(loss=step(*batches()[0]))


def test_float64_sees_through_a_cast_and_finds_the_layer_and_its_eps(ref, port):
    train(ref, float64=True, activations=True)
    verdict = compare(ref, train(port, net(eps=2e-5), float64=True, activations=True))
    assert (verdict.status, verdict.stage, verdict.strength) == ("fail", "forward", "float64 pair")
    assert verdict.layer == "1 (BatchNorm1d); the last that agrees is 0"
    assert verdict.diagnosis == ("BatchNorm.eps is 2e-05 instead of 1e-05 (in 1)",)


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
    [(torch.bfloat16, 0, "pass"), (torch.bfloat16, 0.4, "fail"), (torch.float32, 1e-4, "fail")],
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
