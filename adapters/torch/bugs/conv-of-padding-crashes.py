"""The docs of `torch.nn.functional.conv1d` say: "padding: implicit paddings on both sides of the input"."""

import torch
from torch.nn.functional import conv1d, pad

x, weight, bias = torch.ones(2, 1, 2).transpose(1, 2), torch.ones(4, 2, 1), torch.ones(4)
expected = conv1d(pad(x, (1, 1)), weight, bias, stride=2, dilation=3).tolist()  # both windows are padding
print("expected", expected, flush=True)
got = conv1d(x, weight, bias, stride=2, padding=1, dilation=3).tolist()  # the process crashes
print("got", got)
assert got == expected
