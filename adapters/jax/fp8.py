"""A Dense on Flax's fp8 product. The new histories of magnitudes come out as the gradients of the old."""

from functools import partial

import jax.numpy as jnp
from flax import linen as nn
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from jax import Array

from conformance import spec
from conformance.adapter import Unsupported

from .scope import Scope, Tensors

_ROLES = {"input": "input", "weight": "kernel", "gradient": "output_grad"}


def require_plain_passes(case: spec.Case, mode: str) -> None:
    is_split = case.data.micro_batches or mode == "shard_map"
    if "fp8linear.history" in spec.features(case) and (is_split or case.scaler):
        raise Unsupported("Flax's fp8 histories are gradients, which accumulating or unscaling would change")


def histories(buffers: Tensors) -> Tensors:
    return {name: x for name, x in buffers.items() if name.endswith("_amax")}


def linear(layer: spec.Fp8Linear, x: Array, scope: Scope) -> Array:
    if not layer.history:
        raise Unsupported("Flax's fp8 has delayed scaling only")
    state = {}
    for role, name in _ROLES.items():
        state[f"{name}_amax_history"] = scope.buffers[f"{layer.name}.{role}_amax"]
        state[f"{name}_scale"] = jnp.ones(1, jnp.float32)  # it counts only while the history is all zeros
    product = partial(nn.Fp8DotGeneral, layer.history, name="product")
    variables = scope.variables(layer.name, "kernel") | {OVERWRITE_WITH_GRADIENT: {"product": state}}
    return scope.apply(nn.Dense(layer.outputs, layer.bias, dot_general_cls=product), variables, x)
