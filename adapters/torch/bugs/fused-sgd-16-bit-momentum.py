import torch

weight = torch.ones(64, dtype=torch.bfloat16, requires_grad=True)
weight.sum().backward()
optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.5, fused=True)
momentum = torch.arange(128, dtype=torch.bfloat16)[:64]  # with room for what is written past its end
optimizer.state[weight]["momentum_buffer"] = momentum
optimizer.step()
got, expected = momentum.tolist(), [1 + n / 2 for n in range(64)]
print("got", got[:6], "expected", expected[:6])
assert got == expected
