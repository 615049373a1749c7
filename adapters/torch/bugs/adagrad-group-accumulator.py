"""The docs of `torch.optim.Optimizer.add_param_group` say: "Specifies what Tensors should be
optimized along with group specific optimization options."
"""

import torch

weight = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.Adagrad([{"params": [weight], "initial_accumulator_value": 3.0}], lr=1.0)
weight.sum().backward()
optimizer.step()
got, expected = weight.item(), -1 / (3 + 1) ** 0.5
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-6
