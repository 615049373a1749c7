"""Mistakes that people make in such ports, with the stage that should catch each and the cause to name."""

from typing import NamedTuple

import gpt2_flax
import jax
import optax
from flax import linen as nn


class Mistake(NamedTuple):
    port: str
    name: str
    stage: str
    cause: str | None  # part of the diagnosis; None where the recordings cannot tell it
    model: dict = {}  # noqa: RUF012
    optimizer: dict = {}  # noqa: RUF012


def by_ndim(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def clip_each(updates, _):
    return jax.tree.map(lambda g: g / jax.numpy.maximum(optax.tree.norm(g), 1), updates)


def resnet(name, stage, cause, **model):
    return Mistake("resnet", name, stage, cause, model)


def gpt2(name, stage, cause, **model):
    return Mistake("gpt2", name, stage, cause, model)


def sgd(name, cause, **optimizer):
    return Mistake("resnet", name, "update", cause, {}, optimizer)


def adamw(name, cause, **optimizer):
    return Mistake("gpt2", name, "update", cause, {}, optimizer)


MISTAKES = (
    resnet("SAME padding", "forward", "same-padding", same_padding=True),
    resnet("Keras's BatchNorm eps", "forward", "BatchNorm.eps is 0.001", eps=1e-3),
    resnet(
        "BatchNorm in evaluation mode", "forward", "batchnorm-in-eval-mode", norm=nn.BatchNorm, training=False
    ),
    resnet("summed loss", "forward", "loss-summed", reduce=jax.numpy.sum),
    resnet("detached shortcuts", "gradient", "no gradient reaches", shortcut=jax.lax.stop_gradient),
    resnet("biased running variance", "buffers", "biased-running-variance", norm=nn.BatchNorm),
    resnet("default BatchNorm momentum", "buffers", "move 0.1 times as far", momentum=0.99),
    resnet("PyTorch's momentum copied", "buffers", "batchnorm-momentum-flipped", momentum=0.1),
    sgd("no Nesterov", "nesterov-ignored", nesterov=False),
    sgd("decay after momentum", "sgd-decay-outside-momentum", decoupled=True),
    sgd("no decay", "SGD.weight_decay is 0 ", decay=0.0),
    sgd("rate 1% off", "SGD.lr is 0.0101 ", lr=0.0101),
    gpt2("default LayerNorm eps", "forward", "layernorm-eps-1e-6", eps=1e-6),
    gpt2("exact GELU", "forward", "gelu-erf", approximate_gelu=False),
    gpt2("no causal mask", "forward", None, causal=False),
    gpt2("mean over padding", "forward", "mean-over-ignored-labels", mean_over_padding=True),
    gpt2("detached tied head", "gradient", "tied-weight-detached", head_detached=True),
    adamw("decay mask by ndim", "a decay mask by ndim", mask=by_ndim),
    adamw("default decay", "adamw-decay-1e-4", weight_decay=1e-4),
    adamw("Adam with L2 for AdamW", "adamw-decay-coupled", coupled=True),
    adamw("default β2", "AdamW.beta2 is 0.999 ", b2=0.999),
    adamw("Keras's Adam eps", "adam-eps-1e-7", eps=1e-7),
    adamw("no clipping", "no-clipping", clip=optax.identity()),
    adamw("each tensor clipped alone", "clip-each-tensor", clip=optax.stateless(clip_each)),
    adamw("no warm-up", "schedule-ignored", lr=4e-4),
    adamw("schedule one step ahead", "schedule-one-ahead", lr=lambda count: gpt2_flax.WARMUP(count + 1)),
)
