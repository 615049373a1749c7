"""The docs of `megengine.optimizer.Optimizer.step` say: "Performs a single optimization step." """

import megengine.functional as F
import megengine.module as M
from megengine import amp, optimizer
from megengine.autodiff import GradManager

norm = M.BatchNorm2d(1)
norm.eval()
with GradManager().attach(norm.parameters()) as manager, amp.autocast():
    manager.backward(norm(F.ones((3, 1, 1, 1))).sum())
print("the gradient of the float32 bias is", norm.bias.grad.numpy().dtype)
try:
    optimizer.SGD(norm.parameters(), lr=1).step()
    got = norm.bias.item()
except RuntimeError as error:
    got = str(error).splitlines()[0]
expected = -3.0
print("got", got)
print("expected", expected)
assert got == expected
