import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras

x = keras.ops.array([[[1.0], [2.0]]])  # one window, of these two cells and one of padding
got, expected = float(keras.ops.sum(keras.ops.average_pool(x, 3, 2, "same"))), 1.5
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-6
