import math

import mlx.core as mx

mx.set_default_device(mx.cpu)  # only the CPU has float64
one, errors = mx.array(1.0, mx.float64), []
for name, got, expected in [("exp", mx.exp(one).item(), math.e), ("erf", mx.erf(one).item(), math.erf(1))]:
    print(name, "got", got, "expected", expected)
    errors.append(abs(got - expected))
assert all(error < 1e-14 for error in errors)
