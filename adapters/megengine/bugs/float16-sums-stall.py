"""The docs of `megengine.autodiff.GradManager.backward` say: "Compute gradients (or vector-Jacobian
product) for all attached tensors".
"""

import megengine.functional as F
from megengine import Parameter, amp
from megengine.autodiff import GradManager

bias = Parameter([0.0, 0.0])
with GradManager().attach(bias) as manager:
    with amp.autocast():
        y = F.linear(F.ones((4096, 1)), F.ones((2, 1)), bias)
    manager.backward(y.astype("float32").sum() * 0.1)
got, expected = bias.grad.tolist(), [409.6, 409.6]
print("got", got)
print("expected", expected)
assert abs(got[0] - expected[0]) < 1
