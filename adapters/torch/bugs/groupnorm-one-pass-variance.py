"""The docs of `torch.nn.GroupNorm` say: "The variance is calculated via the biased estimator, equivalent to
`torch.var(input, correction=0)`."
"""

import torch

torch.manual_seed(0)
x = (100 + 0.1 * torch.randn(1, 4, 32, 32)).contiguous(memory_format=torch.channels_last)
got = torch.nn.GroupNorm(1, 4)(x).std().item()
expected = ((x - x.mean()) / (torch.var(x, correction=0) + 1e-5).sqrt()).std().item()
print("got", got, "expected", expected)
assert abs(got - expected) < 0.01
