import megengine as mge
import megengine.functional as F
import megengine.module as M
from megengine import amp
from megengine.autodiff import GradManager

mge.set_default_device("cpu0")
net, x = M.Sequential(M.Conv2d(3, 3, 1), M.BatchNorm2d(3)), F.ones((2, 3, 4, 4))
net.eval()
with GradManager().attach(x) as manager, amp.autocast():
    manager.backward((net(x) ** 2).mean())  # it raises
got, expected = x.grad.numpy().shape, (2, 3, 4, 4)
print("got", got, "expected", expected)
assert got == expected
