"""The docs of `flax.linen.Dense` say: "A linear transformation applied over the last dimension of the
input."
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

x = jnp.ones((1, 1))
layer = nn.Dense(1, False, jnp.float16, kernel_init=nn.initializers.ones, dot_general_cls=nn.Fp8DotGeneral)
variables = layer.init(jax.random.key(0), x)
# One training step fills the histories. From then on a 1 has the code 448, and 448 * 448 is no float16.
gradients = jax.grad(lambda variables: layer.apply(variables, x).sum())(variables)
variables[OVERWRITE_WITH_GRADIENT] = gradients[OVERWRITE_WITH_GRADIENT]
got, expected = layer.apply(variables, x).item(), 1.0
print("got", got, "expected", expected)
assert abs(got - expected) < 0.1
