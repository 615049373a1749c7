import torch

x = torch.tensor([-1.0, 0.0], requires_grad=True)  # its maximum equals the 0 that is to be left out
torch.zeros(1).scatter_reduce(0, torch.tensor([0, 0]), x, "amax", include_self=False).backward()
got, expected = x.grad.tolist(), [0.0, 1.0]
print("got", got, "expected", expected)
assert got == expected
