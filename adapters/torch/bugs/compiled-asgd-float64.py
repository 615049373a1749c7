import torch

weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
weight.sum().backward()
optimizer = torch.optim.ASGD([weight], t0=0)
optimizer.step()
optimizer.load_state_dict(optimizer.state_dict())
torch.compile(optimizer.step, backend="aot_eager")()
got, expected = optimizer.state[weight]["mu"].item(), 1 / 2  # 1 over the number of steps
print("got", got, "expected", expected)
assert got == expected
