import torch

torch.use_deterministic_algorithms(True)  # fills new memory with NaN; otherwise it may hold zeros
weight = torch.ones(64, requires_grad=True)
optimizer, scaler = torch.optim.SGD([weight], lr=0.5, momentum=0.9, fused=True), torch.amp.GradScaler("cpu")
for gradient in (float("inf"), 1.0):  # the scaler skips the first step
    optimizer.zero_grad()
    scaler.scale((weight * gradient).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
got, expected = weight.tolist(), [0.5] * 64
print("got", got[:4], "expected", expected[:4])
assert got == expected
