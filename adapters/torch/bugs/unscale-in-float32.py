"""The docs of `torch.amp.GradScaler.unscale_` say: "Divides ("unscales") the optimizer's gradient tensors by
the scale factor."
"""

import torch

weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
scaler.scale(weight.sum()).backward()
scaler.unscale_(torch.optim.SGD([weight]))
got, expected = weight.grad.item(), 1.0
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-12
