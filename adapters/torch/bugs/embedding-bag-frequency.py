import torch

bag = torch.nn.EmbeddingBag(4, 1, mode="sum", scale_grad_by_freq=True)
bag(torch.tensor([[1, 1, 3]])).sum().backward()
got, expected = bag.weight.grad.flatten().tolist(), [0.0, 1.0, 0.0, 1.0]
print("got", got, "expected", expected)
assert got == expected
