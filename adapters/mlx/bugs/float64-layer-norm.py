import math

import mlx.core as mx
from mlx import nn

mx.set_default_device(mx.cpu)  # only the CPU has float64
x = mx.array([[-1.0, 1.0]], mx.float64)
expected, errors = math.sqrt(0.5), []  # the variance is 1, and so is eps
for layer in (nn.LayerNorm(2, 1.0), nn.RMSNorm(2, 1.0), nn.GroupNorm(1, 2, 1.0, pytorch_compatible=True)):
    layer.set_dtype(mx.float64)
    got = layer(x)[0, 1].item()
    print(type(layer).__name__, "got", got, "expected", expected)
    errors.append(abs(got - expected))
assert all(error < 1e-14 for error in errors)
