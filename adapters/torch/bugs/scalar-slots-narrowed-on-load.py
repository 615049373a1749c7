import torch

weight = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
weight.sum().backward()
optimizer = torch.optim.NAdam([weight])
optimizer.step()
expected = optimizer.state[weight]["mu_product"].item()
optimizer.load_state_dict(optimizer.state_dict())
got = optimizer.state[weight]["mu_product"].item()
print("got", got, "expected", expected)
assert got == expected
