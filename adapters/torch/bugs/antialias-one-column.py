import torch

x = torch.arange(4.0).view(1, 1, 4, 1)
got = torch.nn.functional.interpolate(x, (2, 1), mode="bilinear", antialias=True).flatten()
expected = torch.tensor([5 / 7, 16 / 7])
print("got", got, "expected", expected)
assert torch.allclose(got, expected, rtol=1e-6)
