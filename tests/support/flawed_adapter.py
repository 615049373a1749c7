"""NumPy with flaws that only some cases meet. FLAWS in the environment says which."""

import os
import time
from dataclasses import replace

from conformance import spec
from conformance.adapters.array_api import ADAPTER as NUMPY
from conformance.adapters.array_api import ArrayTrainer


class Trainer(ArrayTrainer):
    def train_step(self, batch):
        flaws, used = os.environ["FLAWS"].split(), spec.features(self._case)
        if "abort" in flaws and "clipvalue" in used:
            os.abort()
        if "hang" in flaws and "clipvalue" in used:
            time.sleep(1000)
        result = super().train_step(batch)
        doubled = [
            name for name, g in result.grads.items() if "tail" in flaws and g.ndim == 2 and len(g) % 4 == 3
        ]
        shape = self._case.data.shape
        met = {"huber": "huber" in used, "wide": shape[-1] > 16, "images": len(shape) == 4}
        doubled += [name for name in result.grads if any(map(met.get, flaws))]
        return replace(result, grads={name: g * (1 + (name in doubled)) for name, g in result.grads.items()})


ADAPTER = replace(
    NUMPY,
    name="flawed",
    build=Trainer,
    supports=("linear*", "tanh", "mse", "huber*", "sgd*", "adam*", "clipvalue", "case.precision=float64"),
)
