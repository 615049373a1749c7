"""The docs of `torch.Tensor.backward` say: "Computes the gradient of current tensor wrt graph leaves." """

import torch

norm = torch.nn.LayerNorm(2, dtype=torch.bfloat16)
torch.set_num_threads(1)  # each thread has a sum of its own
norm(torch.zeros(4096, 2, dtype=torch.bfloat16)).sum().backward()
got, expected = norm.bias.grad[0].item(), 4096
print("got", got, "expected", expected)
assert got == expected
