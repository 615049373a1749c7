"""The docs of `jax.lax.with_sharding_constraint` say: "Mechanism to constrain the sharding of an Array
inside a jitted computation".
"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
halves = NamedSharding(Mesh(jax.devices("cpu"), "x"), PartitionSpec("x"))


def loss(x):
    return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (2,), (1,), "VALID").sum()


def split_loss(x):
    return loss(jax.lax.with_sharding_constraint(x, halves))


x = np.array([4, 3, 2, 1], np.float32)  # each of the three windows has its maximum first
got, expected = (jax.jit(jax.grad(each))(x).tolist() for each in (split_loss, loss))
print("got", got, "expected", expected)
assert got == expected
