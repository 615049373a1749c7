import torch

weight = torch.nn.Parameter(torch.ones(8)[::2])
weight.grad = torch.ones(4)
torch.optim.SGD([weight], lr=0.5, fused=True).step()
got, expected = weight.tolist(), [0.5] * 4
print("got", got, "expected", expected)
assert got == expected
