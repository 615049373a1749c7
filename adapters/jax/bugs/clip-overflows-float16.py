"""The docs of `optax.clip_by_global_norm` say: "Clips updates using their global norm." """

import jax.numpy as jnp
import optax

clip = optax.clip_by_global_norm(1.0)
gradient = jnp.array([300.0], jnp.float16)  # far below the format's largest number, 65,504
got, expected = clip.update(gradient, clip.init(gradient))[0].tolist(), [1.0]
print("got", got, "expected", expected)
assert got == expected
