import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import keras

x = keras.ops.ones((1, 2, 1, 2), "float16")
got, expected = float(jax.jit(keras.ops.dot_product_attention)(x, x, x).mean()), 1.0  # it raises
print("got", got, "expected", expected)
assert got == expected
