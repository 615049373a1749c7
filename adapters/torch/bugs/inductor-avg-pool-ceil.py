import torch

x = torch.ones(1, 1, 4, requires_grad=True)
torch.compile(torch.nn.AvgPool1d(3, 2, ceil_mode=True))(x).sum().backward()
got, expected = x.grad[0, 0, -1].item(), 1 / 2  # the last window has two cells
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-7
