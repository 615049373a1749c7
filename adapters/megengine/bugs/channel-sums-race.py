import megengine as mge
import megengine.functional as F
import megengine.module as M
import numpy as np
from megengine import Parameter, Tensor
from megengine.autodiff import GradManager

mge.set_default_device("cpu0")
images = np.random.randn(5, 4, 7, 6)


def different_gradients(parameters, forward):
    manager, seen = GradManager().attach(parameters), set()
    for _ in range(300):  # it is a race, so it may take many tries
        for parameter in parameters:
            parameter.grad = None
        with manager.attach(x := Tensor(images)):
            manager.backward((forward(x) ** 2).mean())
        seen.add(b"".join(parameter.grad.numpy().tobytes() for parameter in parameters))
    return len(seen)


biases = [Parameter(F.ones((1, 4, 1, 1))) for _ in range(2)]
wide, narrow = M.Conv2d(4, 5, 3, 2, 1), M.Conv2d(4, 5, 1, 2)
frozen = M.Sequential(M.Conv2d(4, 6, 1), M.BatchNorm2d(6))
frozen.eval()
got = [
    different_gradients(biases, lambda x: x + biases[0] + biases[1]),
    different_gradients([*wide.parameters(), *narrow.parameters()], lambda x: wide(x) + narrow(x)),
    different_gradients([*frozen.parameters()], frozen),
]
expected = [1, 1, 1]
print("got", got, "expected", expected)
assert got == expected
