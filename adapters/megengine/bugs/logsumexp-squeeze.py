"""The docs of `megengine.functional.logsumexp` say: "Calculates the logarithm of the inputs' exponential sum
along the given axis."
"""

import megengine.functional as F
import numpy as np
from megengine import Tensor

# With one element along the last axis, the result is that element. cross_entropy is built on this function.
x = np.array([[[1.0]], [[2.0]]], "float32")
got = F.logsumexp(Tensor(x), axis=2).tolist()
expected = [[1.0], [2.0]]
print("got", got)
print("expected", expected)
assert got == expected
