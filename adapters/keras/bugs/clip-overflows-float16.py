import os
from importlib.util import find_spec

os.environ.setdefault("KERAS_BACKEND", "jax" if find_spec("jax") else "torch")  # it shows on both

import keras

weight = keras.Variable([1.0], dtype="float16")
gradient = keras.ops.full((1,), 300.0, "float16")  # far below the format's largest number, 65,504
keras.optimizers.SGD(0.5, global_clipnorm=1.0).apply([gradient], [weight])
got, expected = keras.ops.convert_to_numpy(weight).item(), 0.5
print("got", got, "expected", expected)
assert abs(got - expected) < 0.01
