"""The docs of `megengine.jit.trace` say that it provides "accelerated evalutaion via :meth:`.__call__`"."""

import megengine.functional as F
from megengine import Parameter, Tensor, amp, jit
from megengine.autodiff import GradManager

weight = Parameter([[1.0]])


def gradient(x):
    with GradManager().attach(x) as manager:
        with amp.autocast():
            loss = F.linear(x + x, weight).astype("float32").sum()
        manager.backward(loss)
    return x.grad


def both(first, second):
    return gradient(first), gradient(second)


expected = [each.item() for each in both(Tensor([[1.0]]), Tensor([[2.0]]))]
traced = jit.trace(both)
try:
    for _ in range(2):
        got = [each.item() for each in traced(Tensor([[1.0]]), Tensor([[2.0]]))]
except RuntimeError as error:
    got = str(error).splitlines()[0]
print("got", got)
print("expected", expected)
assert got == expected
