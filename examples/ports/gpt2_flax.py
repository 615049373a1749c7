"""The port: GPT-2 in Flax. The defaults of `Model` and `optimizer` are right; mistakes.py changes them."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.traverse_util import path_aware_map
from sizes import GPT2Size


class GELU(nn.Module):
    """A module, so that capture_intermediates sees it."""

    approximate: bool

    def __call__(self, x):
        return nn.gelu(x, self.approximate)


class MLP(nn.Module):
    approximate: bool

    @nn.compact
    def __call__(self, x):
        hidden = GELU(self.approximate, name="act")(nn.Dense(4 * x.shape[-1], name="up")(x))
        return nn.Dense(x.shape[-1], name="down")(hidden)


class Model(nn.Module):
    size: GPT2Size
    eps: float = 1e-5
    approximate_gelu: bool = True
    causal: bool = True
    head_detached: bool = False
    mean_over_padding: bool = False

    @nn.compact
    def __call__(self, tokens, labels):
        def norm(x, name):
            return nn.LayerNorm(self.eps, use_fast_variance=False, name=name)(x)

        size = self.size
        embed = nn.Embed(size.vocabulary, size.width, name="tokens")
        x = embed(tokens) + nn.Embed(size.context, size.width, name="positions")(jnp.arange(tokens.shape[1]))
        mask = nn.make_causal_mask(tokens) if self.causal else None
        for i in range(size.layers):
            attention = nn.MultiHeadDotProductAttention(size.heads, name=f"attention{i}")
            x = x + attention(norm(x, f"first_norm{i}"), mask=mask)
            x = x + MLP(self.approximate_gelu, name=f"mlp{i}")(norm(x, f"second_norm{i}"))
        head = jax.lax.stop_gradient(embed.embedding) if self.head_detached else embed.embedding
        logits, targets = norm(x, "final_norm")[:, :-1] @ head.T, labels[:, 1:]
        counted = targets >= 0
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(counted, targets, 0))
        return (losses * counted).sum() / (counted.size if self.mean_over_padding else counted.sum())


def by_name(params):
    return path_aware_map(lambda path, _: path[-1] in ("kernel", "embedding"), params)


WARMUP = optax.linear_schedule(1e-4, 4e-4, 3)
CLIP = optax.clip_by_global_norm(1.0)


def optimizer(lr=WARMUP, clip=CLIP, coupled=False, **changes):
    options = {"b2": 0.95, "weight_decay": 0.1, "mask": by_name} | changes
    if coupled:
        decay = optax.add_decayed_weights(options.pop("weight_decay"), options.pop("mask"))
        return optax.chain(clip, decay, optax.adam(lr, **options))
    return optax.chain(clip, optax.adamw(lr, **options))
