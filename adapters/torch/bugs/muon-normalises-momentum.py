"""The docs of `torch.optim.Muon` say: "momentum (float, optional): momentum factor (default: 0.95)" """

import torch


def momentum_after_step(dtype):
    weight = torch.zeros(2, 2, dtype=dtype, requires_grad=True)
    optimizer = torch.optim.Muon([weight], momentum=0.5, nesterov=False)
    (8 * weight).sum().backward()
    optimizer.step()
    return optimizer.state[weight]["momentum_buffer"].tolist()


got, expected = momentum_after_step(torch.bfloat16), momentum_after_step(torch.float32)
print("got", got, "expected", expected)
assert got == expected
