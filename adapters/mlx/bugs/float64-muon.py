import mlx.core as mx

mx.set_default_device(mx.cpu)  # only the CPU has float64
zero, one = mx.zeros((1, 1), mx.float64), mx.ones((1, 1), mx.float64)
got, expected = mx.addmm(zero, one, one, alpha=2.0315).item(), 2.0315  # one of Muon's coefficients
print("got", got, "expected", expected)
assert got == expected
