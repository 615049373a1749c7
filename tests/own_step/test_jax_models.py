"""Correct steps of Flax Linen and NNX models, in float32 and in bf16."""

import numpy as np
import pytest
from jax_steps import (
    CLASSES,
    FEATURES,
    TOKENS,
    WIDTH,
    Decoder,
    NnxNormed,
    Normed,
    jax,
    jnp,
    labelled,
    linen_training,
    next_token,
    nn,
    nnx,
    nnx_training,
    optax,
    sentences,
)
from verdicts import assert_right


def images(seed):
    random = np.random.RandomState(seed)
    return random.standard_normal((6, 8, 8, 3)).astype("f"), random.randint(CLASSES, size=6)


def compact(function):
    """A Linen module of a function of the module and its input."""

    class Model(nn.Module):
        dtype: object
        __call__ = nn.compact(function)

    return Model


@compact
def resnet(self, x):
    def convolved(x):
        return nn.BatchNorm(False, dtype=self.dtype)(nn.Conv(WIDTH, (3, 3), dtype=self.dtype)(x))

    x = nn.max_pool(nn.relu(convolved(x)), (2, 2), (2, 2))
    return nn.Dense(CLASSES, dtype=self.dtype)(nn.relu(x + convolved(x)).mean((1, 2)))


@compact
def vit(self, x):
    x = nn.Conv(WIDTH, (4, 4), 4, dtype=self.dtype)(x).reshape(len(x), -1, WIDTH)
    x = x + self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(self.dtype)
    attention = nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False, dtype=self.dtype)
    x = x + attention(nn.LayerNorm(dtype=self.dtype)(x))
    return nn.Dense(CLASSES, kernel_init=nn.initializers.zeros, dtype=self.dtype)(nn.gelu(x).mean(1))


@compact
def unet(self, x):
    down = nn.avg_pool(
        nn.swish(nn.GroupNorm(2, dtype=self.dtype)(nn.Conv(WIDTH, (3, 3), dtype=self.dtype)(x))),
        (2, 2),
        (2, 2),
    )
    return nn.ConvTranspose(3, (2, 2), (2, 2), dtype=self.dtype)(down) + jax.image.resize(
        down[..., :3], x.shape, "linear"
    )


@compact
def lstm(self, tokens):
    x = nn.Embed(TOKENS, WIDTH, dtype=self.dtype)(tokens)
    return nn.Dense(TOKENS, dtype=self.dtype)(nn.RNN(nn.OptimizedLSTMCell(WIDTH, dtype=self.dtype))(x))


@compact
def variational(self, x):
    mean, log_scale = jnp.split(nn.Dense(4, dtype=self.dtype)(x), 2, -1)
    z = mean + jnp.exp(log_scale) * jax.random.normal(self.make_rng("dropout"), mean.shape, self.dtype)
    divergence = (mean**2 + jnp.exp(2 * log_scale) - 2 * log_scale).sum(-1) / 2
    return nn.Dense(FEATURES, dtype=self.dtype)(nn.softplus(z)), divergence


def evidence(apply, batch):
    decoded, divergence = apply(batch[0])
    return (optax.huber_loss(decoded, batch[0]).sum(-1) + divergence).mean()


@compact
def experts(self, x):
    gates, chosen = jax.lax.top_k(nn.softmax(nn.Dense(4, dtype=self.dtype)(x)), 2)
    outputs = nn.DenseGeneral((4, WIDTH), dtype=self.dtype)(x)
    mixed = (jnp.take_along_axis(nn.elu(outputs), chosen[..., None], 1) * gates[..., None]).sum(1)
    return nn.Dense(CLASSES, dtype=self.dtype)(mixed)


class Block(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, x, _):
        hidden = nn.Dense(WIDTH, dtype=self.dtype)(nn.RMSNorm(dtype=self.dtype)(x))
        return x + nn.Dropout(0.1, deterministic=False)(nn.gelu(hidden)), None


@compact
def scanned(self, x):
    options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}, "length": 3}
    x, _ = nn.scan(nn.remat(Block), **options)(self.dtype)(nn.Dense(WIDTH, dtype=self.dtype)(x), None)
    return nn.Dense(CLASSES, dtype=self.dtype)(x)


class Llama(nnx.Module):
    def __init__(self, rngs, dtype):
        def linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, dtype=dtype, rngs=rngs)

        self.embed = nnx.Embed(TOKENS, WIDTH, dtype=dtype, rngs=rngs)
        self.first, self.second = (nnx.RMSNorm(WIDTH, dtype=dtype, rngs=rngs) for _ in range(2))
        self.qkv, self.gate_up, self.down = linear(WIDTH, 2 * WIDTH), linear(WIDTH, 32), linear(16, WIDTH)

    def __call__(self, tokens):
        def rotated(x):
            angles = jnp.arange(x.shape[1])[:, None, None] / 100 ** (jnp.arange(2) / 2)
            (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

        x = self.embed(tokens)
        q, k, v = jnp.split(self.qkv(self.first(x)).reshape(*tokens.shape, 4, 4), [2, 3], 2)
        x = x + jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True).reshape(x.shape)
        gate, up = jnp.split(self.gate_up(self.second(x)), 2, -1)
        return self.embed.attend(x + self.down(nnx.silu(gate) * up))


class Adapted(nnx.Module):
    def __init__(self, rngs, dtype):
        self.base = nnx.LoRALinear(FEATURES, WIDTH, lora_rank=2, dtype=dtype, lora_dtype=dtype, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.leaky_relu(self.base(x)))


class Recurrent(nnx.Module):
    def __init__(self, rngs, dtype):
        self.embed = nnx.Embed(TOKENS, WIDTH, dtype=dtype, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(WIDTH, WIDTH, dtype=dtype, rngs=rngs))

    def __call__(self, tokens):
        return self.embed.attend(self.rnn(self.embed(tokens)))


class Pure(nnx.Module):
    """With its weights in the narrow format too."""

    def __init__(self, rngs, dtype):
        options = {"dtype": dtype, "param_dtype": dtype, "rngs": rngs}
        self.conv, self.head = nnx.Conv(3, WIDTH, (3, 3), **options), nnx.Linear(WIDTH, CLASSES, **options)

    def __call__(self, x):
        return self.head(nnx.remat(lambda conv, x: nnx.gelu(conv(x)).max((1, 2)))(self.conv, x))


def denoised(apply, batch):
    return jnp.square(apply(batch[0]) - jnp.tanh(batch[0])).mean()


def of(model, dtype):
    return lambda rngs: model(rngs, dtype)


WARM = optax.warmup_cosine_decay_schedule(0, 0.01, 2, 10)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(WARM))
STEPS = {
    "BatchNorm and dropout": lambda x: linen_training(Normed(x), labelled),
    "decoder": lambda x: linen_training(Decoder(x), next_token, sentences, CLIPPED),
    "ResNet": lambda x: linen_training(resnet(x), labelled, images, optax.sgd(0.1, 0.9, True)),
    "ViT": lambda x: linen_training(vit(x), labelled, images, CLIPPED),
    "U-Net": lambda x: linen_training(unet(x), denoised, images, optax.lion(1e-3)),
    "LSTM": lambda x: linen_training(lstm(x), next_token, sentences, optax.rmsprop(1e-3)),
    "VAE": lambda x: linen_training(variational(x), evidence, optimizer=optax.adafactor(0.01)),
    "experts": lambda x: linen_training(experts(x), labelled, optimizer=optax.lamb(0.01)),
    "scan and remat": lambda x: linen_training(scanned(x), labelled, optimizer=optax.adagrad(0.1)),
    "NNX BatchNorm and dropout": lambda x: nnx_training(of(NnxNormed, x), labelled),
    "NNX Llama": lambda x: nnx_training(of(Llama, x), next_token, sentences, optax.contrib.muon(0.01)),
    "NNX LoRA": lambda x: nnx_training(of(Adapted, x), labelled, jit=lambda step: step),
    "NNX GRU": lambda x: nnx_training(of(Recurrent, x), next_token, sentences, CLIPPED),
    "NNX narrow weights": lambda x: nnx_training(of(Pure, x), labelled, images, optax.adam(0.01)),
}
QUICK = {("NNX BatchNorm and dropout", "float32"), ("scan and remat", "bfloat16")}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=() if (name, dtype) in QUICK else pytest.mark.full)
        for name in STEPS
        for dtype in ("float32", "bfloat16")
    ],
)
def test_a_correct_step_passes(name, dtype):
    assert_right(STEPS[name](jnp.dtype(dtype)))
