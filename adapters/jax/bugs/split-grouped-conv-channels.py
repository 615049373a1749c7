"""The docs of `jax.lax.with_sharding_constraint` say: "Mechanism to constrain the sharding of an Array
inside a jitted computation".
"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)
quarters = NamedSharding(Mesh(jax.devices("cpu"), "x"), PartitionSpec("x"))


def loss(kernel, x):
    y = jax.lax.conv_general_dilated(x, kernel, (1,), "VALID", feature_group_count=2)
    return (y * y).sum() / 2


def split_loss(kernel, x):
    return loss(jax.lax.with_sharding_constraint(kernel, quarters), x)


kernel = np.ones((8, 2, 1), np.float32)
x = np.array([[[1], [1], [2], [2]]], np.float32)  # the first group reads ones, and the second twos
got, expected = (jax.jit(jax.grad(each))(kernel, x)[:, 0, 0].tolist() for each in (split_loss, loss))
print("got", got, "expected", expected)
assert got == expected
