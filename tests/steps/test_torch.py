"""Recording PyTorch, as its users write their loops."""

import copy

import pytest
from torch_loops import batches, net, stepper, train

from conformance import compare, record, snapshot, verify_synced
from conformance.errors import InputError

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim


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


def test_accumulation_agrees_with_one_batch(ref, port):
    def plain():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(9, 17), nn.Tanh(), nn.Linear(17, 3))

    train(ref, plain(), float64=True, loop={"clip": 0.1}, settings={"clip_norm": 0.1})
    verdict = compare(ref, train(port, plain(), loop={"clip": 0.1, "parts": 4}))
    assert (verdict.status, verdict.strength) == ("pass", "float64 reference")
    assert any(row.score for row in verdict.rows)  # the update was replayed


def test_live_dropout(ref, port):
    verdict = compare(train(ref), train(port, net(dropout=0.5)))
    assert (verdict.status, verdict.diagnosis) == ("fail", ("dropout is live in the candidate only: 3",))
    verdict = compare(port, ref)
    assert (verdict.status, verdict.diagnosis) == ("inconclusive", ("dropout is live in the reference: 3",))
    assert compare(train(ref, net(dropout=0.5)), port).ok  # the same seed


def test_gradients_that_are_never_cleared_fail_at_the_second_step(ref, port):
    def forgetful(params):
        optimizer = optim.AdamW(params, fused=True)
        optimizer.zero_grad = lambda: None
        return optimizer

    verdict = compare(train(ref), train(port, make=forgetful))
    assert (verdict.status, verdict.stage) == ("fail", "gradient")
    assert {row.step for row in verdict.rows if not row.ok} == {2}
    assert "is zero_grad missing" in verdict.diagnosis[0]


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
