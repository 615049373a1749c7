"""Reads JAX's pytrees, and makes and keeps its arrays."""

import jax
import numpy as np

from conformance.tensors.tensor import Array


def children(node: object) -> list[tuple[object, object]] | None:
    """One level of a pytree, by key; None for a leaf."""
    if jax.tree_util.all_leaves([node]):
        return None
    pairs, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(_spelling(path[0]), child) for path, child in pairs]


def _spelling(key: object) -> object:
    return next((getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field)), key)


def placed_as(old: jax.Array | Array, values: Array) -> jax.Array:
    new: jax.Array = jax.device_put(values, getattr(old, "sharding", None))
    return new


def host_views(array: jax.Array) -> list[Array]:
    """A step that donates an array deletes it, unless NumPy has a view of its memory."""
    data = jax.random.key_data(array) if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key) else array
    return [np.asarray(shard.data) for shard in data.addressable_shards if shard.device.platform == "cpu"]
