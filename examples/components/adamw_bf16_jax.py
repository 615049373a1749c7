"""Optax's AdamW with its first moment in bf16, as large models are often trained."""

import jax.numpy as jnp
import optax

from conformance import spec
from conformance.adapters.jax import Stored, swap


def adamw_bf16(learning_rate, b1, b2, eps, weight_decay):
    return optax.adamw(learning_rate, b1, b2, eps, mu_dtype=jnp.bfloat16, weight_decay=weight_decay)


ADAPTER = swap(spec.AdamW, adamw_bf16, state={"exp_avg": Stored(dtype="bfloat16")})
