import torch

expected, results = {0.5}, []
for dtype in (torch.bfloat16, torch.float16):
    weight = torch.ones(64, dtype=dtype, requires_grad=True)
    weight.sum().backward()
    torch.optim.SGD([weight], lr=0.5, fused=True).step()
    results.append(got := set(weight.tolist()))
    print(dtype, "got", got, "expected", expected)
assert results == [expected, expected]
