import megengine as mge
import megengine.functional as F
import numpy as np

mge.set_default_device("cpu0")
image, errors = mge.Tensor(np.arange(16).reshape(1, 1, 4, 4), dtype="float16"), []
for pool, options, expected in [
    (F.avg_pool2d, {"mode": "average"}, 2.5),
    (F.max_pool2d, {}, 5.0),
    (F.adaptive_avg_pool2d, {}, 2.5),
]:
    got = pool(image, 2, **options).numpy().item(0)  # the process may crash
    print(pool.__name__, "got", got, "expected", expected, flush=True)
    errors.append(abs(got - expected))
assert all(error < 1e-3 for error in errors)
