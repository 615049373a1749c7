"""The JAX adapter, unchanged, on a JAX that is broken in a way of its own for each mode."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

from conformance.adapters import jax as adapter


def drifting(apply_updates):
    """Only the second device's replica moves too far."""
    import jax

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    whole = jax.sharding.PartitionSpec()

    def apply(params, updates):
        factor = 1 + jax.lax.axis_index("x")
        return apply_updates(params, jax.tree.map(lambda step: factor * step, updates))

    return jax.shard_map(apply, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)


def build(case, mode, device):
    import jax
    import optax

    mock.patch.stopall()
    jax.clear_caches()
    target, broken = {
        "remat": ("jax.checkpoint", lambda function: function),
        "tensor": ("jax.lax.with_sharding_constraint", lambda tree, _: tree),
        "chunked_loss": ("jax.lax.map", lambda function, xs, batch_size: jax.vmap(function)(xs)),
        "expert": ("conformance.adapters.jax.sharding.Plan._split", lambda *_: jax.sharding.PartitionSpec()),
        "eager": ("jax.disable_jit", nullcontext),
        "data": ("optax.apply_updates", drifting(optax.apply_updates)),
    }[mode]
    mock.patch(target, broken).start()
    return adapter.ADAPTER.build(case, mode, device)


ADAPTER = replace(adapter.ADAPTER, build=build)
