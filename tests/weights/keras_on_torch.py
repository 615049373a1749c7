"""The weight checks on a Keras model, for a process whose backend is PyTorch."""

import pickle

import keras
import numpy as np
import torch

from conformance import snapshot, verify_changed, verify_resume, verify_synced


def build():
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4, "tanh"), *layers])
    model.compile("adam", "mse", metrics=["mae"])
    model.optimizer.build(model.trainable_variables)
    return model


def step(model, index):
    rng = np.random.default_rng(index)
    torch.manual_seed(index)  # dropout draws from it
    model.reset_metrics()
    return model.train_on_batch(rng.normal(size=(8, 6)), rng.normal(size=(8, 1)))


def resume(variables):
    def save(model, path):
        path.write_bytes(pickle.dumps([each.numpy() for each in variables(model)]))

    def load(model, path):
        for variable, value in zip(variables(model), pickle.loads(path.read_bytes()), strict=True):
            variable.assign(value)

    return verify_resume(build=build, step=step, save=save, load=load, steps=2)


resume(lambda model: model.variables + model.optimizer.variables).assert_ok()
assert resume(lambda model: model.variables).diagnosis[0].startswith("lost optimizer")

model = build()
before = snapshot(model)
for index in range(3):
    step(model, index)
    verify_changed(before, model).assert_ok()

clone = keras.models.clone_model(model)
assert not verify_synced(model, clone).ok
clone.set_weights(model.get_weights())
verify_synced(model, clone).assert_ok()

model.layers[-1].trainable = False
before = snapshot(model)
model.layers[-1].bias.assign([7.0])
assert "frozen, but moved" in verify_changed(before, model).summary()
