import megengine as mge
import megengine.functional as F
import numpy as np
from megengine import Tensor, jit
from megengine.autodiff import GradManager

mge.set_default_device("cpu0")
packed = Tensor(np.random.randn(1, 4 * 12 * 13) / 3)
manager = GradManager().attach(packed)
biases = {"qbias": True, "kbias": True, "vbias": True, "obias": True}


def backward(x):
    with manager.attach(x):
        y = F.nn.multi_head_attention(x, x, x, 12, 3, 0.0, 0.0, packed, **biases)[0]
        manager.backward((y**2).mean())
    return y


for _ in range(100):  # now and then, one of the later traces raises
    traced = jit.trace(backward, symbolic=True)
    for x in np.random.randn(2, 4, 5, 12):
        packed.grad = None
        y = traced(Tensor(x)).numpy()
got, expected = y.shape, (4, 5, 12)
print("got", got, "expected", expected)
assert got == expected
