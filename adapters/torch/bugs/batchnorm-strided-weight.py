"""The docs of `torch.Tensor.backward` say: "Computes the gradient of current tensor wrt graph leaves." """

import torch
from torch.nn import functional

x, weight = torch.ones(2, 3, requires_grad=True), torch.arange(1.0, 7.0)[::2]
y = functional.batch_norm(x, torch.zeros(3), torch.ones(3), weight, eps=1e-12)  # x * weight
y.backward(torch.ones(2, 3))
got, expected = x.grad[0], weight
print("got", got, "expected", expected)
assert torch.allclose(got, expected)
