"""The docs of `torch.optim.RMSprop` say of `centered`: "the gradient is normalized by an estimation of its
variance", and of `eps`: "term added to the denominator to improve numerical stability".
"""

import torch


def weights_are_finite(dtype, gradients, steps):
    weight = torch.nn.Parameter(torch.ones(len(gradients), dtype=dtype))
    optimizer = torch.optim.RMSprop([weight], eps=1e-3, centered=True)
    for _ in range(steps):
        weight.grad = gradients.to(dtype)
        optimizer.step()  # it takes the root of E[g²] − E[g]², which rounding can make negative
    return bool(weight.isfinite().all())


small, steady = torch.tensor([1e-3]), torch.linspace(0.5, 1, 20)
got = [weights_are_finite(torch.float16, small, 20), weights_are_finite(torch.float32, steady, 2000)]
print("got", got, "expected", [True, True])
assert got == [True, True]
