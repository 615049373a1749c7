import megengine as mge
import megengine.functional as F

mge.set_default_device("cpu0")
got, expected = F.adaptive_avg_pool2d(F.ones((1, 1, 2, 2)), 3).sum().item(), 9.0  # the process crashes
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-3
