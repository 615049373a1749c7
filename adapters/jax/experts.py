"""A mixture of experts: tokens sorted by expert, and one `ragged_dot` for each of the two projections."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from conformance import spec

from .scope import Scope


def experts(layer: spec.Experts, x: Array, scope: Scope) -> Array:
    tokens = x.reshape(-1, layer.width).astype(scope.dtype)
    router = nn.Dense(layer.experts, use_bias=False)
    logits = scope.apply(router, scope.variables(f"{layer.name}.router", "kernel"), tokens)
    probabilities = nn.softmax(logits.astype(float))
    gates, chosen = jax.lax.top_k(probabilities, layer.top_k)
    if layer.normalized:
        gates /= gates.sum(-1, keepdims=True)
    is_chosen = jax.nn.one_hot(chosen, layer.experts, dtype=jnp.int32).sum(1)
    if layer.balance:
        real = scope.batch.get("real")
        where = None if real is None else jnp.repeat(real, len(tokens) // len(real))[:, None]
        shares, means = (each.mean(0, float, where=where) for each in (is_chosen, probabilities))
        scope.penalties[layer.name] = layer.balance * layer.experts * (shares * means).sum()
    order = jnp.argsort(chosen.ravel())
    weights = (
        scope.params[f"{layer.name}.{role}.weight"].astype(scope.dtype) for role in ("gate_up", "down")
    )
    rows = _through_experts(tokens[order // layer.top_k], is_chosen.sum(0, dtype=jnp.int32), *weights)
    weighted = rows[jnp.argsort(order)].reshape(*chosen.shape, -1) * gates[..., None]
    return weighted.sum(1).astype(scope.dtype).reshape(x.shape)


def _through_experts(rows: Array, counts: Array, gate_up: Array, down: Array) -> Array:
    """The first `counts[0]` rows are the first expert's, and so on."""
    gate, up = jnp.split(jax.lax.ragged_dot(rows, gate_up, counts), 2, -1)
    return jax.lax.ragged_dot(nn.silu(gate) * up, down, counts)
