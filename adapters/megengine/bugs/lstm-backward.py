import megengine as mge
import megengine.module as M
import numpy as np
from megengine import Tensor
from megengine.autodiff import GradManager

mge.set_default_device("cpu0")
lstm, x = M.LSTM(3, 7, batch_first=True), Tensor(np.linspace(-1, 1, 60).reshape(4, 5, 3))
lstm._flatten_weights[...] = np.sin(np.arange(28 * 12)).reshape(28, 12) / 3
with GradManager().attach(x) as manager:
    manager.backward(lstm(x)[0].sum())  # the process may abort
slope = (lstm(x + 0.01)[0].sum() - lstm(x - 0.01)[0].sum()) / 0.02
got, expected = x.grad.sum().item(), slope.item()
print("got", got, "expected", expected)
assert abs(got / expected - 1) < 0.05
