import os

os.environ["XLA_FLAGS"] = "--xla_cpu_max_isa=SSE4_2"  # as on an x86 CPU without F16C
os.environ["JAX_PLATFORMS"] = "cpu"

import jax.numpy as jnp

got, expected = jnp.ones(3).astype(jnp.float16).sum().item(), 3.0  # it raises
print("got", got, "expected", expected)
assert got == expected
