"""The weight checks on a Keras model, for a process whose backend is PyTorch."""

import keras
import numpy as np

from conformance import snapshot, verify_changed


def build():
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4, "tanh"), *layers])
    model.compile("adam", "mse", metrics=["mae"])
    return model


def step(model, index):
    rng = np.random.default_rng(index)
    model.reset_metrics()
    return model.train_on_batch(rng.normal(size=(8, 6)), rng.normal(size=(8, 1)))


model = build()
before = snapshot(model)
for index in range(3):
    step(model, index)
    verify_changed(before, model).assert_ok()

model.layers[-1].trainable = False
before = snapshot(model)
model.layers[-1].bias.assign([7.0])
assert "frozen, but moved" in verify_changed(before, model).summary()
