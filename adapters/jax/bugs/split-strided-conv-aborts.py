"""The docs of `jax.lax.with_sharding_constraint` say: "Mechanism to constrain the sharding of an Array
inside a jitted computation".
"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
halves = NamedSharding(Mesh(jax.devices("cpu"), "x"), PartitionSpec(None, None, "x"))


def loss(x):
    return (jax.lax.conv_general_dilated(x, np.ones((1, 1, 1), np.float32), (2,), [(1, 1)]) ** 2).sum()


def split_loss(x):
    return loss(jax.lax.with_sharding_constraint(x, halves))


x = np.ones((1, 1, 8), np.float32)
expected = jax.jit(jax.grad(loss))(x).tolist()
print("expected", expected, flush=True)
got = jax.jit(jax.grad(split_loss))(x).tolist()  # the process aborts
print("got", got)
assert got == expected
