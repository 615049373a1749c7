import megengine.module as M
from megengine import amp

conv = amp.convert_module_format(M.Conv2d(3, 5, 2))
conv.load_state_dict(conv.state_dict())
got, expected = conv.weight.format, "nhwc"
print("got", got, "expected", expected)
assert got == expected
