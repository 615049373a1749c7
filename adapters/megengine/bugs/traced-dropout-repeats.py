import megengine.functional as F
from megengine import jit

both = jit.trace(lambda x, y: (F.dropout(x, 0.5), F.dropout(y, 0.5)))
masks = [mask.numpy().tobytes() for _ in range(3) for mask in both(F.ones(64), F.ones(64))]
got, expected = len(set(masks)), 6  # different masks, from three calls of two dropouts
print("got", got, "expected", expected)
assert got == expected
