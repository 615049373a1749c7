import mlx.core as mx
from mlx import optimizers

mx.set_default_device(mx.cpu)  # only the CPU has float64
adafactor = optimizers.Adafactor()
for gradient in (0.0, 1.0):
    adafactor.apply_gradients({"w": mx.array([gradient], mx.float64)}, {"w": mx.ones(1, mx.float64)})
got, expected = adafactor.state["w"]["exp_avg_sq"].item(), 2**-0.8
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-14
