"""Bugs planted in the real PyTorch, under the unchanged adapter, by code that imports no fault."""

import pytest
from harness import check_here
from patching import Patch, after_init, around, assert_caught, instead

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
nn, optim, F = torch.nn, torch.optim, torch.nn.functional


def params(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def stepping(kind, before=lambda _: None, after=lambda _: None):
    def step(original, self, *args, **kwargs):
        with torch.no_grad():
            before(self)
            original(self, *args, **kwargs)
            after(self)

    return around(kind, "step", step)


def configured(kind, **settings):
    def change(optimizer):
        for group in optimizer.param_groups:
            group.update(
                {name: value(group) if callable(value) else value for name, value in settings.items()}
            )

    return after_init(kind, change)


def attribute(kind, name, value):
    return after_init(kind, lambda module: setattr(module, name, value))


def weight_gradients(change):
    return after_init(nn.Linear, lambda layer: layer.weight.register_hook(change))


def passing(owner, function, **keywords):
    return around(owner, function, lambda original, *args, **kwargs: original(*args, **kwargs | keywords))


def one_nan(optimizer):
    params(optimizer)[0].view(-1)[5] = float("nan")


def rmsprop_eps_inside(self):
    (group,) = self.param_groups
    for p in group["params"]:
        v = self.state[p]["square_avg"].lerp_(p.grad**2, 1 - group["alpha"])
        p.data -= group["lr"] * p.grad / (v + group["eps"]).sqrt()


def adam_by_hand(*, correct_bias=True, eps_first=False):
    def step(self):
        (group,) = self.param_groups
        b1, b2 = group["betas"]
        for p in group["params"]:
            state = self.state[p]
            t = float(state["step"].add_(1))
            m, v = state["exp_avg"].lerp_(p.grad, 1 - b1), state["exp_avg_sq"].lerp_(p.grad**2, 1 - b2)
            c1, c2 = (1 - b1**t, (1 - b2**t) ** 0.5) if correct_bias else (1, 1)
            root = (v.sqrt() + group["eps"]) / c2 if eps_first else v.sqrt() / c2 + group["eps"]
            p.data -= group["lr"] * m / c1 / root

    return instead(optim.Adam, "step", step)


def biased_running_variance(original, x, mean, variance, weight, bias, training, momentum, eps):
    kept = variance.clone()
    y = original(x, mean, variance.clone(), weight, bias, training, momentum, eps)
    variance.copy_(kept.lerp(x.detach().transpose(0, 1).flatten(1).var(1, correction=0), momentum))
    return y


def layer_norm_by_std(x, _, weight, bias, eps):
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, correction=0, keepdim=True) + eps) * weight + bias


def mean_over_padding(original, logits, labels, *args, **kwargs):
    return original(logits, labels, *args, **kwargs, reduction="none").mean()


def clip_one_by_one(original, parameters, limit):
    for p in parameters:
        original(p, limit)


def forget_optimizer_state(original, self, saved):
    original(self, saved | {"state": {}})


def mask_disagreeing_signs(optimizer):
    for p in params(optimizer):
        optimizer.state[p]["exp_avg"] *= optimizer.state[p]["exp_avg"] * p.grad > 0


def focal_loss(original, logits, labels, *args, **kwargs):
    losses = original(logits, labels, *args, **kwargs, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def clamp_weights(optimizer):
    for p in params(optimizer):
        p.clamp_(-0.5, 0.5)


def round_weights_to_fp16(optimizer):
    for p in params(optimizer):
        p.copy_(p.half())


IN_THE_CATALOGUE = {
    "step does nothing": Patch(
        instead(optim.AdamW, "step", lambda self: None), "adamw/mlp", "update", "step-does-nothing"
    ),
    "rate 0.1% high": Patch(
        configured(optim.AdamW, lr=lambda g: g["lr"] * 1.001),
        "adamw/mlp",
        "update",
        "AdamW.lr is 0.01001 instead of 0.01",
    ),
    "gradients doubled under Adam": Patch(
        after_init(optim.Adam, lambda o: [p.register_hook(lambda g: 2 * g) for p in params(o)]),
        "adam/mlp",
        "gradient",
        "gradients-doubled",
    ),
    "gradients x 1.25": Patch(
        after_init(optim.Adam, lambda o: [p.register_hook(lambda g: 1.25 * g) for p in params(o)]),
        "adam/mlp",
        "gradient",
        "the gradients' scale is 1.25",
    ),
    "LayerNorm eps": Patch(
        attribute(nn.LayerNorm, "eps", 1e-6), "layernorm/rows", "forward", "layernorm-eps-1e-6"
    ),
    "BatchNorm momentum flipped": Patch(
        attribute(nn.modules.batchnorm._BatchNorm, "momentum", 0.9),
        "model/convnet",
        "buffers",
        "batchnorm-momentum-flipped",
    ),
    "BatchNorm eps": Patch(
        attribute(nn.modules.batchnorm._BatchNorm, "eps", 1e-3),
        "batchnorm/images",
        "forward",
        "BatchNorm.eps is 0.001",
    ),
    "biased running variance": Patch(
        around(F, "batch_norm", biased_running_variance),
        "batchnorm/rows",
        "buffers",
        "biased-running-variance",
    ),
    "LayerNorm by std": Patch(
        instead(F, "layer_norm", layer_norm_by_std), "layernorm/eps", "forward", "norm-eps-outside-root"
    ),
    "tanh GELU": Patch(attribute(nn.GELU, "approximate", "tanh"), "model/gpt", "forward", "gelu-tanh"),
    "leaky slope": Patch(
        attribute(nn.LeakyReLU, "negative_slope", 0.2),
        "activation/leaky-relu",
        "forward",
        "LeakyReLU.slope is 0.2 ",
    ),
    "ReLU as maximum": Patch(
        instead(F, "relu", lambda x, inplace: torch.maximum(x, x.new_zeros(()))),
        "kink/relu",
        "gradient",
        "relu-slope-half-at-zero",
    ),
    "padding not counted": Patch(
        attribute(nn.AvgPool2d, "count_include_pad", False),
        "pool/avg-padded",
        "forward",
        "avg-pool-padding-uncounted",
    ),
    "flipped kernel": Patch(
        around(F, "conv2d", lambda conv, x, w, *rest: conv(x, w.flip(2, 3), *rest)),
        "conv/plain",
        "forward",
        "kernel-flipped",
    ),
    "NHWC flatten": Patch(
        instead(nn.Flatten, "forward", lambda _, x: x.permute(0, 2, 3, 1).flatten(1)),
        "model/convnet",
        "forward",
        "flatten-channels-last",
    ),
    "no causal mask": Patch(
        passing(F, "scaled_dot_product_attention", is_causal=False),
        "attention/causal",
        "forward",
        "causal-mask-missing",
    ),
    "unscaled attention": Patch(
        passing(F, "scaled_dot_product_attention", scale=1.0),
        "attention/plain",
        "forward",
        "attention-unscaled",
    ),
    "padding index 0": Patch(
        attribute(nn.Embedding, "padding_idx", 0),
        "embedding/repeated-ids",
        "gradient",
        "embedding-row-zero-frozen",
    ),
    "summed loss": Patch(passing(F, "mse_loss", reduction="sum"), "loss/mse", "forward", "loss-summed"),
    "mean over padding": Patch(
        around(F, "cross_entropy", mean_over_padding),
        "loss/ignored-labels",
        "forward",
        "mean-over-ignored-labels",
    ),
    "no smoothing": Patch(
        passing(F, "cross_entropy", label_smoothing=0.0),
        "loss/label-smoothing",
        "forward",
        "CrossEntropy.label_smoothing is 0 ",
    ),
    "smooth L1": Patch(
        instead(F, "huber_loss", lambda x, y, delta: F.smooth_l1_loss(x, y, beta=delta)),
        "loss/huber-delta",
        "forward",
        "huber-as-smooth-l1",
    ),
    "Optax's decay": Patch(
        configured(optim.AdamW, weight_decay=1e-4), "adamw/mlp", "update", "adamw-decay-1e-4"
    ),
    "wrong beta2": Patch(
        configured(optim.Adam, betas=(0.9, 0.99)), "adam/mlp", "update", "Adam.beta2 is 0.99 "
    ),
    "wrong eps": Patch(
        configured(optim.Adam, eps=1e-6), "adam/tiny-gradients", "update", "Adam.eps is 1e-06"
    ),
    "decoupled Adam": Patch(
        configured(optim.Adam, decoupled_weight_decay=True), "adam/decay", "update", "adam-decay-decoupled"
    ),
    "no bias correction": Patch(adam_by_hand(correct_bias=False), "adam/mlp", "update", "no-bias-correction"),
    "Keras's Adam": Patch(adam_by_hand(eps_first=True), "adam/eps", "update", "adam-eps-before-correction"),
    "RMSprop eps inside": Patch(
        instead(optim.RMSprop, "step", rmsprop_eps_inside), "rmsprop/eps", "update", "rmsprop-eps-inside-root"
    ),
    "no Nesterov": Patch(configured(optim.SGD, nesterov=False), "sgd/nesterov", "update", "nesterov-ignored"),
    "wrong momentum": Patch(
        configured(optim.SGD, momentum=0.95), "sgd/momentum", "update", "SGD.momentum is 0.95 "
    ),
    "no clipping": Patch(
        instead(nn.utils, "clip_grad_norm_", lambda *_: None), "clip/norm-adamw", "update", "no-clipping"
    ),
    "clipping one by one": Patch(
        around(nn.utils, "clip_grad_norm_", clip_one_by_one), "clip/norm-sgd", "update", "clip-each-tensor"
    ),
    "clipping by the largest": Patch(
        passing(nn.utils, "clip_grad_norm_", norm_type="inf"),
        "clip/norm-sgd",
        "update",
        "clip-by-largest-element",
    ),
    "milestones early": Patch(
        around(
            optim.lr_scheduler.MultiStepLR,
            "__init__",
            lambda init, self, o, milestones, gamma: init(self, o, [m - 1 for m in milestones], gamma),
        ),
        "schedule/step-sgd",
        "update",
        "schedule-one-ahead",
    ),
    "state not loaded": Patch(
        around(optim.Adam, "load_state_dict", forget_optimizer_state),
        "resume/adam",
        "setup",
        "resume-loses-slots",
    ),
}

NOT_IN_THE_CATALOGUE = {
    "one NaN": Patch(stepping(optim.AdamW, after=one_nan), "adamw/mlp", "update", None),
    "weights clamped": Patch(stepping(optim.SGD, after=clamp_weights), "sgd/momentum", "update", None),
    "weights through fp16": Patch(
        stepping(optim.Adam, after=round_weights_to_fp16), "adam/mlp", "update", None
    ),
    "cautious Adam": Patch(stepping(optim.AdamW, before=mask_disagreeing_signs), "adamw/mlp", "update", None),
    "centralised gradients": Patch(
        weight_gradients(lambda g: g - g.mean(1, keepdim=True)), "adam/mlp", "gradient", None
    ),
    "gradient rows reversed": Patch(weight_gradients(lambda g: g.flip(0)), "sgd/mlp", "gradient", None),
    "Mish for SiLU": Patch(instead(F, "silu", F.mish), "activation/silu", "forward", None),
    "sigmoid GELU": Patch(
        instead(nn.GELU, "forward", lambda _, x: x * (1.702 * x).sigmoid()), "model/convnet", "forward", None
    ),
    "reflected padding": Patch(
        attribute(nn.Conv2d, "padding_mode", "reflect"), "conv/padded", "forward", None
    ),
    "focal loss": Patch(around(F, "cross_entropy", focal_loss), "loss/cross-entropy", "forward", None),
    "attention dropout": Patch(
        passing(F, "scaled_dot_product_attention", dropout_p=0.1), "model/gpt", "forward", None
    ),
    "gradient by frequency": Patch(
        attribute(nn.Embedding, "scale_grad_by_freq", True), "embedding/repeated-ids", "gradient", None
    ),
}

PATCHES = IN_THE_CATALOGUE | NOT_IN_THE_CATALOGUE


@pytest.mark.parametrize("name", PATCHES)
def test_a_planted_bug_fails_at_its_stage_with_its_cause(name, monkeypatch):
    patch = PATCHES[name]
    assert check_here("torch", patch.case).status == "pass"
    patch.apply(monkeypatch)
    assert_caught(check_here("torch", patch.case), patch)


def test_a_run_that_claims_float32_and_multiplies_in_bf16_fails(monkeypatch):
    def narrow_linear(linear, x, weight, bias):
        return linear(x.bfloat16(), weight.bfloat16(), bias.bfloat16()).float()

    around(F, "linear", narrow_linear)(monkeypatch)
    result = check_here("torch", "adamw/mlp")
    assert (result.status, result.stage) == ("fail", "forward")


def test_a_run_that_claims_autocast_and_stays_in_float32_fails(monkeypatch):
    around(torch, "autocast", lambda autocast, device, *_, **__: autocast(device, enabled=False))(monkeypatch)
    result = check_here("torch", "bf16-autocast/mlp")
    assert (result.status, result.stage, result.failures[0].tensor) == ("fail", "setup", "output")
