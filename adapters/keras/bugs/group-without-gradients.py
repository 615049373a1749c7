import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras

used, unused = keras.Variable(1.0), keras.Variable(1.0)
first, second = keras.optimizers.SGD(0.125), keras.optimizers.SGD(0.5)
optimizer = keras.optimizers.MultiOptimizer(lambda weight: first if weight is used else second)
optimizer.apply([keras.ops.ones(()), None], [used, unused])  # it raises
got, expected = float(keras.ops.convert_to_numpy(used)), 0.875
print("got", got, "expected", expected)
assert got == expected
