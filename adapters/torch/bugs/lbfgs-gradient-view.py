"""The docs of `torch.optim.LBFGS.step` say: "Perform a single optimization step." """

import torch


def weight_after_step(memory_format):
    weight = torch.ones(2, 2, 2, 2).to(memory_format=memory_format).requires_grad_()
    weight.sum().backward()
    try:
        torch.optim.LBFGS([weight], max_iter=1).step(weight.sum)
    except RuntimeError as error:
        return error
    return weight.mean().item()


got, expected = weight_after_step(torch.channels_last), weight_after_step(torch.contiguous_format)
print("got", got, "expected", expected)
assert got == expected
