import math
import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

keras.config.set_x64_mode("explicit_x64")
keras.config.set_floatx("float64")
q, kv = keras.ops.ones((1, 1, 1, 1)), keras.ops.reshape(keras.ops.arange(2, dtype="float64"), (1, 2, 1, 1))
got, expected = float(keras.ops.sum(keras.ops.dot_product_attention(q, kv, kv))), 1 / (1 + math.exp(-1))
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-14
