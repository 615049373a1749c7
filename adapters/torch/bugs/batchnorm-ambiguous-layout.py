"""The docs of `torch.Tensor.backward` say: "Computes the gradient of current tensor wrt graph leaves." """

import torch

norm = torch.nn.BatchNorm2d(2)
features = norm(torch.randn(1, 2, 1, 4)).transpose(1, 3)  # the channels come last, as a linear layer wants
(features @ torch.tensor([[1.0], [0.0]])).sum().backward()  # which uses only the first
got, expected = norm.bias.grad.tolist(), [4, 0]
print("got", got, "expected", expected)
assert got == expected
