"""The docs of `megengine.module.LayerNorm` say: "Applies Layer Normalization over a mini-batch of inputs"."""

import megengine.functional as F
import megengine.module as M
from megengine.autodiff import GradManager

norm, first_position = M.LayerNorm(2), F.arange(6).reshape(1, 3, 2)[:, :1]
try:
    with GradManager().attach(norm.parameters()) as manager:
        manager.backward(norm(first_position).sum())
    got = norm.bias.grad.tolist()
except RuntimeError as error:
    got = str(error.__cause__ or error).splitlines()[0]
expected = [1.0, 1.0]
print("got", got)
print("expected", expected)
assert got == expected
