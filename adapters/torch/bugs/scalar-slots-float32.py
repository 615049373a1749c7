import torch

weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
weight.sum().backward()
torch.optim.ASGD([weight], lr=0.1, lambd=0).step()
got, expected = weight.item(), -0.1
print("got", got, "expected", expected)
assert got == expected
