import torch
from torch.utils.checkpoint import checkpoint

norm = torch.nn.BatchNorm1d(1)
checkpoint(norm, torch.tensor([[1.0], [3.0]]), use_reentrant=False).sum().backward()
got, expected = norm.running_mean.item(), 0.2  # a tenth of the batch's mean
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-7
