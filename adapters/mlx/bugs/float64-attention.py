import math

import mlx.core as mx

mx.set_default_device(mx.cpu)  # only the CPU has float64
q, kv = mx.ones((1, 1, 1, 1), mx.float64), mx.array([[[[0.0], [1.0]]]], mx.float64)
got, expected = mx.fast.scaled_dot_product_attention(q, kv, kv, scale=0.7).item(), 1 / (1 + math.exp(-0.7))
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-14
