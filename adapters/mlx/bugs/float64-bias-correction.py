import mlx.core as mx
from mlx import optimizers

mx.set_default_device(mx.cpu)  # only the CPU has float64
betas = [0.5, 1 - 2**-25 - 2**-10]  # the second is no float32
adam = optimizers.Adam(mx.array(0.125, mx.float64), betas, eps=0, bias_correction=True)
weights = adam.apply_gradients({"w": mx.ones(1, mx.float64)}, {"w": mx.ones(1, mx.float64)})
got, expected = weights["w"].item(), 0.875  # the first step is the rate
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-14
