import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)
mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))


def loss(table, ids):
    ids = jax.lax.with_sharding_constraint(ids, NamedSharding(mesh, PartitionSpec("x")))
    return jnp.take(table, ids, axis=0).sum()


ids = np.array([1, 1, 1])  # three ids on two devices, and none of them is 0
got, expected = jax.jit(jax.grad(loss))(np.zeros((2, 1), np.float32), ids).tolist(), [[0.0], [3.0]]
print("got", got, "expected", expected)
assert got == expected
