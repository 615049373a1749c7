import mlx.core as mx
from mlx import optimizers

gradients = {"w": mx.ones(1)}
optimizers.SGD(0.1, weight_decay=0.5).apply_gradients(gradients, {"w": mx.ones(1)})
got, expected = gradients["w"].item(), 1.0
print("got", got, "expected", expected)
assert got == expected
