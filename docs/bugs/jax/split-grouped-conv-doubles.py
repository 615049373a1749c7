"""The docs of `jax.lax.with_sharding_constraint` say: "Mechanism to constrain the sharding of an Array
inside a jitted computation".
"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)
mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))


def loss(kernel, x):
    return jax.lax.conv_general_dilated(x, kernel, (1,), "VALID", feature_group_count=2).sum()


def split_loss(kernel, x):
    return loss(kernel, jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec("data"))))


kernel, x = np.ones((2, 1, 1), np.float32), np.ones((4, 2, 1), np.float32)
got, expected = (jax.jit(jax.grad(each))(kernel, x).ravel().tolist() for each in (split_loss, loss))
print("got", got, "expected", expected)
assert got == expected
