import megengine.module as M
import numpy as np
from megengine import Tensor, amp

net = amp.convert_module_format(M.Sequential(M.Pad(((0, 0), (0, 0), (0, 1), (0, 1))), M.Conv2d(3, 5, 2)))
image = Tensor(np.ones((1, 3, 4, 4), "float32"), format="nhwc")
got, expected = net(image).numpy().size, 5 * 4 * 4  # it raises
print("got", got, "expected", expected)
assert got == expected
