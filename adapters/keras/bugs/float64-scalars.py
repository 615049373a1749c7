import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

keras.config.set_x64_mode("explicit_x64")
keras.config.set_floatx("float64")
got, expected = float(keras.ops.cast(0.1, "float64")), 0.1  # as an optimizer casts its rate and its betas
print("got", got, "expected", expected)
assert got == expected
