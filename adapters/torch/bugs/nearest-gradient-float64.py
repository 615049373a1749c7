import torch

x = torch.arange(26.0, dtype=torch.float64, requires_grad=True)  # each cell holds its index
cell = torch.nn.functional.interpolate(x[None, None], 22)[0, 0, 11]
cell.backward()
got, expected = x.grad.argmax().item(), int(cell.item())  # the cell with the gradient, and the one read
print("got", got, "expected", expected)
assert got == expected
