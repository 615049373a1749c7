from megengine import Parameter, optimizer

sgd = optimizer.SGD([Parameter([1.0])], lr=0.1)
sgd.load_state_dict(sgd.state_dict())  # it raises
got, expected = sgd.param_groups[0]["lr"], 0.1
print("got", got, "expected", expected)
assert got == expected
