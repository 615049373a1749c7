import torch

weight = torch.ones(1, requires_grad=True)
weight.sum().backward()
torch.optim.SGD([weight], lr=0.1, momentum=0.9, nesterov=True, foreach=True).step()
got, expected = weight.grad.item(), 1.0
print("got", got, "expected", expected)
assert got == expected
