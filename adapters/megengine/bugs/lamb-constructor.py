from megengine import Parameter, Tensor, optimizer

weight = Parameter([1.0])
lamb = optimizer.LAMB([weight], lr=0.1)  # it raises
weight.grad = Tensor([1.0])
lamb.step()
got, expected = weight.item(), 0.9
print("got", got, "expected", expected)
assert abs(got - expected) < 1e-3
