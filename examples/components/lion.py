"""lion-pytorch's Lion, an optimizer that torch.optim lacks."""

from lion_pytorch import Lion

from conformance import spec
from conformance.adapters.torch import swap

ADAPTER = swap(spec.Lion, Lion)
