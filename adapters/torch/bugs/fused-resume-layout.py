import torch

weight = torch.zeros(1, 2, 1, 2).to(memory_format=torch.channels_last).requires_grad_()
weight.grad = torch.zeros_like(weight)
optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5, fused=True)
saved = {0: {"momentum_buffer": torch.tensor([2.0, 4, 6, 8]).view(1, 2, 1, 2)}}  # channels-first
optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
optimizer.step()
got, expected = weight.flatten().tolist(), [-1.0, -2.0, -3.0, -4.0]
print("got", got, "expected", expected)
assert got == expected
