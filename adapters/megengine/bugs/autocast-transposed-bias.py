"""The docs of `megengine.functional.conv_transpose2d` say: "bias added to the result of convolution (if
given)."
"""

import megengine.functional as F
from megengine import Tensor, amp

bias = Tensor([1.0, 2.0, 4.0]).reshape(1, 3, 1, 1)
with amp.autocast():
    y = F.conv_transpose2d(F.zeros((1, 1, 1, 1)), F.ones((1, 3, 1, 1)), bias)
got, expected = y.flatten().tolist(), [1.0, 2.0, 4.0]
print("got", got)
print("expected", expected)
assert got == expected
