import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

mesh, rows = Mesh(jax.devices()[:1], "x"), PartitionSpec("x")
loss = jax.shard_map(optax.ctc_loss, mesh=mesh, in_specs=rows, out_specs=rows)
batch = jnp.zeros((1, 3, 2)), jnp.zeros((1, 3)), jnp.ones((1, 1), int), jnp.zeros((1, 1))
got = loss(*batch).item()  # it raises
expected = optax.ctc_loss(*batch).item()
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-6
