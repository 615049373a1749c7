"""The docs of `torch.nn.functional.conv1d` say: "padding: implicit paddings on both sides of the input"."""

import torch
from torch.nn.functional import conv1d, pad

x, conv = torch.ones(2, 1, 2).transpose(1, 2), torch.nn.Conv1d(2, 4, 1, stride=2, padding=1, dilation=3)
# Both windows are padding, so the result is the bias.
expected = conv1d(pad(x, (1, 1)), conv.weight, conv.bias, stride=2, dilation=3).tolist()
print("expected", expected, flush=True)
got = conv(x).tolist()  # the process crashes
print("got", got)
assert got == expected
