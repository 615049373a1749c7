"""The training loop of both ports. It states no settings: the candidate is held to the reference's."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import unflatten_dict

import conformance


@partial(jax.jit, static_argnums=0)
def gradients(model, params, stats, batch):
    def loss(params):
        variables = {"params": params, "batch_stats": stats}
        return model.apply(
            variables, *batch, mutable=["batch_stats", "intermediates"], capture_intermediates=True
        )

    return jax.value_and_grad(loss, has_aux=True)(params)


@partial(jax.jit, static_argnums=0, donate_argnums=(2, 3))
def update(optimizer, grads, opt_state, params):
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def record(folder, model, optimizer, weights, batches):
    """`weights` are by dotted name, as `conformance.convert_weights` gives them."""
    arrays = {name: jnp.array(x, float) for name, x in weights.items()}
    stats = unflatten_dict({name: x for name, x in arrays.items() if name.endswith((".mean", ".var"))}, ".")
    params = unflatten_dict(
        {name: x for name, x in arrays.items() if not name.endswith((".mean", ".var"))}, "."
    )
    opt_state = optimizer.init(params)
    with conformance.record(folder, params=params, buffers=stats) as run:
        for batch in batches:
            (loss, state), grads = gradients(model, params, stats, batch)
            params, opt_state = update(optimizer, grads, opt_state, params)
            stats, layers = state.get("batch_stats", {}), state["intermediates"]
            run.step(loss=loss, grads=grads, params=params, buffers=stats, batch=batch, activations=layers)
