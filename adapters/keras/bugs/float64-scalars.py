import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

keras.config.set_x64_mode("explicit_x64")
keras.config.set_floatx("float64")
weight = keras.Variable(1.0)
keras.optimizers.Adam(0.125, epsilon=0).apply([keras.ops.ones(())], [weight])
got, expected = float(keras.ops.convert_to_numpy(weight)), 0.875  # the first step is the rate
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-13
