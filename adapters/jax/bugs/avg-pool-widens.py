"""The docs of `flax.linen.avg_pool` say: "count_include_pad: a boolean whether to include padded tokens in
the average calculation".
"""

import jax.numpy as jnp
from flax import linen as nn

x = jnp.ones((1, 4, 1), jnp.bfloat16)
# Nothing is padded, so the argument should change nothing.
got, expected = (nn.avg_pool(x, (2,), count_include_pad=counts).dtype for counts in (False, True))
print("got", got, "expected", expected)
assert got == expected
