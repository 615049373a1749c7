import math

import mlx.core as mx
from mlx import nn

mx.set_default_device(mx.cpu)  # only the CPU has float64
x = mx.array([[[1.0, 0.0], [1.0, 0.0]]], mx.float64)  # the second position is turned by one radian
got, expected = nn.RoPE(2)(x)[0, 1, 0].item(), math.cos(1)
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-14
