"""The docs of `jax.nn.dot_product_attention` say: "If return_residual is False, returns an array of the
attention output with the same shape as :code:`query`."
"""

import jax
import jax.numpy as jnp

x = jnp.ones((1, 2, 1, 2), jnp.float16)
expected = jax.nn.dot_product_attention(x, x, x).tolist()  # without jit, it falls back to a plain product
try:
    got = jax.jit(jax.nn.dot_product_attention)(x, x, x).tolist()
except ValueError as error:
    got = repr(error)
print("got", got, "expected", expected)
assert got == expected
