"""The docs of `torch.Tensor.backward` say: "Computes the gradient of current tensor wrt graph leaves." """

import torch

torch.backends.mkldnn.enabled = False  # as on a CPU for which oneDNN has no bf16
conv = torch.nn.Conv1d(1, 1, 1, dtype=torch.bfloat16)
conv(torch.ones(1024, 1, 1, dtype=torch.bfloat16)).sum().backward()
got, expected = conv.weight.grad.item(), 1024
print("got", got, "expected", expected)
assert got == expected
