import mlx.core as mx
from mlx import optimizers

mx.set_default_device(mx.cpu)  # only the CPU has float64
weights = optimizers.SGD(0.1).apply_gradients({"w": mx.ones(1, mx.float64)}, {"w": mx.zeros(1, mx.float64)})
got, expected = weights["w"].item(), -0.1
print("got", got, "expected", expected)
assert got == expected
