import megengine.module as M
from megengine import amp, optimizer

conv = amp.convert_module_format(M.Conv2d(3, 5, 2))
adam = optimizer.Adam(conv.parameters(), lr=0.1)  # it raises
got, expected = len(adam.param_groups), 1
print("got", got, "expected", expected)
assert got == expected
