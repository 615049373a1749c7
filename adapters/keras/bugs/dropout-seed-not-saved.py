import os
from importlib.util import find_spec
from tempfile import TemporaryDirectory

os.environ.setdefault("KERAS_BACKEND", "jax" if find_spec("jax") else "torch")  # it shows on both

import keras


def seeded():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5)])


def mask(model):
    output = keras.ops.convert_to_numpy(model(keras.ops.ones((1, 64)), training=True))
    return "".join("1" if kept else "0" for kept in output[0])


model = seeded()
print("the first mask is", mask(model))
with TemporaryDirectory() as folder:
    model.save_weights(f"{folder}/step.weights.h5")
    resumed = seeded()
    resumed.load_weights(f"{folder}/step.weights.h5")
got, expected = mask(resumed), mask(model)
print("got", got, "expected", expected)
assert got == expected
