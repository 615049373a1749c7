import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

keras.config.set_x64_mode("explicit_x64")
keras.config.set_floatx("float64")
got, expected = float(keras.optimizers.schedules.PolynomialDecay(0.1, 1, 0.1)(0)), 0.1
print("got", got, "expected", expected)
assert got == expected
