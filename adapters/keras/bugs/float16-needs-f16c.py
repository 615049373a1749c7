import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ["XLA_FLAGS"] = "--xla_cpu_max_isa=SSE4_2"  # as on an x86 CPU without F16C
os.environ["JAX_PLATFORMS"] = "cpu"

import keras

got, expected = float(keras.ops.sum(keras.ops.ones(3, "float16"))), 3.0  # it raises
print("got", got, "expected", expected)
assert got == expected
