import megengine.module as M
import numpy as np
from megengine import Tensor, amp

norm = amp.convert_module_format(M.BatchNorm1d(2))
got, expected = norm(Tensor([[0.0, 10.0], [2.0, 12.0]])).numpy()[0].tolist(), [-1.0, -1.0]  # it raises
print("got", got, "expected", expected)
assert np.allclose(got, expected, atol=1e-3)
