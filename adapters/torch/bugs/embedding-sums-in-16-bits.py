"""The docs of `torch.Tensor.backward` say: "Computes the gradient of current tensor wrt graph leaves." """

import torch

table = torch.nn.Embedding(1, 1, dtype=torch.bfloat16)
table(torch.zeros(4096, dtype=torch.int64)).sum().backward()
got, expected = table.weight.grad.item(), 4096
print("got", got, "expected", expected)
assert got == expected
