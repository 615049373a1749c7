"""The docs of `megengine.functional.max_pool2d` say: "Applies a 2D max pooling over an input tensor." """

import megengine.functional as F

crop = F.arange(16).reshape(1, 1, 4, 4)[:, :, :2, :2]
try:
    got = F.max_pool2d(crop, 2).item()
except RuntimeError as error:
    got = str(error).splitlines()[0]
expected = 5.0
print("got", got)
print("expected", expected)
assert got == expected
