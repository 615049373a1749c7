import mlx.core as mx

mx.set_default_device(mx.cpu)  # only the CPU has float64
x, weight = mx.ones((1, 1, 1), mx.float64), mx.array([[[1 + 2**-40]]], mx.float64)
got, expected = mx.conv1d(x, weight).item(), 1 + 2**-40
print("got", got, "expected", expected)
assert got == expected
