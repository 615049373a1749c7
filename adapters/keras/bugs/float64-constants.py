import math
import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras

keras.config.set_x64_mode("explicit_x64")
keras.config.set_floatx("float64")
got, expected = float(keras.activations.gelu(keras.ops.ones(()))), (1 + math.erf(math.sqrt(0.5))) / 2
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-14
