"""torchao's AdamW, which keeps both moments as 8-bit codes."""

from torchao.optim import AdamW8bit

from conformance import spec
from conformance.adapters.torch import Stored, swap

CODES = Stored(bits=8, decode=lambda x: x.dequantize())

ADAPTER = swap(spec.AdamW, AdamW8bit, state=dict.fromkeys(["exp_avg", "exp_avg_sq", "max_exp_avg_sq"], CODES))
