import megengine.module as M
import numpy as np
from megengine import Tensor, amp
from megengine.autodiff import GradManager

conv = amp.convert_module_format(M.Conv2d(3, 5, 2))
with GradManager().attach(conv.weight, lambda param, grad: grad / 2) as manager:
    manager.backward(conv(Tensor(np.ones((1, 3, 4, 4), "float32"), format="nhwc")).sum())
got, expected = conv.weight.grad.shape, (5, 3, 2, 2)
print("got", got, "expected", expected)
assert got == expected
