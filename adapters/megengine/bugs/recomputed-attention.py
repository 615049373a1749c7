import os

import megengine as mge
import megengine.functional as F
import numpy as np
from megengine import Tensor, jit
from megengine.autodiff import GradManager

os.environ["MEGENGINE_INPUT_NODE_USE_STATIC_SHAPE"] = "1"
mge.set_default_device("cpu0")
parts = [Tensor(np.random.randn(*shape) / 3) for shape in [(12, 12)] * 4 + [(12,)] * 4]
manager = GradManager().attach(parts)
biases = {"qbias": True, "kbias": True, "vbias": True, "obias": True}


def backward(x):
    with manager.attach(x):
        packed = F.concat([(p.T if p.ndim == 2 else p).reshape(1, -1) for p in parts], axis=1)
        y = F.nn.multi_head_attention(x, x, x, 12, 3, 0.0, 0.0, packed, **biases)[0]
        manager.backward((y**2).mean())
    return y


def gradient(function, x):
    for part in parts:
        part.grad = None
    function(Tensor(x))
    return np.concatenate([part.grad.numpy().ravel() for part in parts])


traced = jit.trace(backward, symbolic=True, dtr_config=jit.DTRConfig(1, evictee_minimum_size=0))
differences = [gradient(traced, x) - gradient(backward, x) for x in np.random.randn(6, 4, 5, 12)]
got, expected = np.abs(differences).max(), 0.0  # how far the traced gradient is from the eager one
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-3
