"""The docs of `jax.lax.with_sharding_constraint` say: "Mechanism to constrain the sharding of an Array
inside a jitted computation".
"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 4)
mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))


def gradient(kernel, x, *split):
    def loss(kernel):
        cut = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*split)))
        groups = x.shape[1] // kernel.shape[1]
        y = jax.lax.conv_general_dilated(cut, kernel, (1,), "VALID", feature_group_count=groups)
        return (y * y).sum()

    return jax.jit(jax.grad(loss))(kernel).ravel().tolist()


x = np.ones((2, 2, 8), np.float32)
depthwise, dense = np.ones((2, 1, 1), np.float32), np.ones((1, 2, 3), np.float32)
got = gradient(depthwise, x, "data"), gradient(dense, x, None, None, "data")  # split by example, by position
expected = gradient(depthwise, x), gradient(dense, x)
print("got", got, "expected", expected)
assert got == expected
