import megengine as mge
import megengine.functional as F
from megengine import Parameter, Tensor, amp, jit
from megengine.autodiff import GradManager

mge.set_default_device("cpu0")
weight, scaler = Parameter([1.0]), amp.GradScaler(init_scale=16)
manager = GradManager().attach(weight)


@jit.trace(symbolic=False)
def backward(x):
    with manager:
        scaler.backward(manager, F.nn.square_loss(weight, x))


for _ in range(2):  # the second call replays the trace
    weight.grad = None
    backward(Tensor([-0.5]))
got, expected = weight.grad.item(), 3.0
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-3
