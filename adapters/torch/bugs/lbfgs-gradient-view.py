"""The docs of `torch.optim.LBFGS.step` say: "Perform a single optimization step." """

import torch


def weight_after_step(memory_format):
    weight = torch.ones(2, 2, 2, 2).to(memory_format=memory_format).requires_grad_()
    weight.sum().backward()
    torch.optim.LBFGS([weight], max_iter=1).step(weight.sum)
    return weight.mean().item()


expected = weight_after_step(torch.contiguous_format)
got = weight_after_step(torch.channels_last)  # it raises
print("got", got, "expected", expected)
assert got == expected
