from megengine import Parameter, amp
from megengine.autodiff import GradManager

used, unused = Parameter([1.0]), Parameter([1.0])
with GradManager().attach([used, unused]) as manager:
    amp.GradScaler().backward(manager, (3 * used).sum())  # it raises
got, expected = used.grad.item(), 3.0
print("got", got, "expected", expected)
assert got == expected
