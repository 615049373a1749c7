import megengine.functional as F
import megengine.module as M

conv = M.Conv1d(4, 4, 3, groups=2)
got, expected = conv(F.ones((1, 4, 3))).numpy().shape, (1, 4, 1)  # it raises
print("got", got, "expected", expected)
assert got == expected
