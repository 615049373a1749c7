import mlx.core as mx

mx.set_default_device(mx.cpu)  # only the CPU has float64
got, expected = (mx.array(1.0, mx.float64) * 0.1).item(), 0.1
print("got", got, "expected", expected)
assert got == expected
