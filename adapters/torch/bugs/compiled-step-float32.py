import torch

weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
weight.sum().backward()
torch.compile(torch.optim.Adam([weight], lr=1, eps=0).step, backend="aot_eager")()
got, expected = weight.item(), -1.0  # the first step is the rate
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-12
