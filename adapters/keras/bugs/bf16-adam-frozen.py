import os
from importlib.util import find_spec

os.environ.setdefault("KERAS_BACKEND", "jax" if find_spec("jax") else "torch")  # it shows on both

import keras

weight = keras.Variable(1.0, dtype="bfloat16")
keras.optimizers.Adam(0.125, epsilon=0).apply([keras.ops.ones((), "bfloat16")], [weight])
got, expected = float(keras.ops.convert_to_numpy(weight)), 0.875  # the first step is the rate
print("got", got, "expected", expected)
assert abs(got - expected) < 0.01
