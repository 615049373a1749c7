"""The docs of `torch.autocast` say: "When entering an autocast-enabled region, Tensors may be any type." """

import torch

# It shows on an x86 CPU without AVX-512, or with ONEDNN_MAX_CPU_ISA=AVX2 in the environment.
lstm, x = torch.nn.LSTM(2, 3), torch.ones(4, 1, 2)
with torch.autocast("cpu", torch.bfloat16):
    expected = lstm(x.bfloat16())[0].shape
    try:
        got = lstm(x)[0].shape
    except RuntimeError as error:
        got = error
print("got", got, "expected", expected)
assert got == expected
