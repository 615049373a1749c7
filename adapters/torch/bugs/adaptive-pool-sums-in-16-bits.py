"""The docs of `torch.nn.AdaptiveAvgPool3d` say: "Applies a 3D adaptive average pooling over an input signal
composed of several input planes."
"""

import torch

x = torch.ones(1, 1, 16, 16, 16, dtype=torch.bfloat16)
got, expected = torch.nn.AdaptiveAvgPool3d((2, 1, 1))(x).flatten().tolist(), [1, 1]
print("got", got, "expected", expected)
assert got == expected
