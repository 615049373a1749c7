"""The docs of `torch.nn.CrossEntropyLoss` say: "the weighted mean of the output is taken"."""

import math

import torch

logits, labels = torch.zeros(16, 1000, dtype=torch.float16), torch.zeros(16, dtype=torch.int64)
got, expected = torch.nn.CrossEntropyLoss(label_smoothing=0.1)(logits, labels).item(), math.log(1000)
print("got", got, "expected", expected)
assert abs(got - expected) < 0.1
