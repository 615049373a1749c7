"""Activations and dropout."""

from typing import Annotated

from msgspec import Meta

from conformance.spec.base import Positive, Real
from conformance.spec.layers.base import BaseLayer


class ReLU(BaseLayer, frozen=True):
    """`max(x, 0)`, with derivative 0 at zero."""


class LeakyReLU(BaseLayer, frozen=True):
    """`x` above zero and `slope * x` elsewhere, so its derivative at zero is `slope`."""

    slope: Real = 0.01


class GELU(BaseLayer, frozen=True):
    """`x * Φ(x)`, by erf or else by the `tanh` approximation."""

    tanh: bool = False


class SiLU(BaseLayer, frozen=True):
    """`x * sigmoid(x)`."""


class Tanh(BaseLayer, frozen=True):
    """The hyperbolic tangent."""


class Sigmoid(BaseLayer, frozen=True):
    """`1 / (1 + exp(-x))`."""


class Scale(BaseLayer, frozen=True):
    """`factor * x`."""

    factor: Real


class SoftCap(BaseLayer, frozen=True):
    """`cap * tanh(x / cap)`."""

    cap: Positive


class Dropout(BaseLayer, frozen=True):
    """Drops each element with probability `rate`, and divides the others by `1 - rate`.

    With `whole_examples` it is stochastic depth. A trainer draws the mask, and reports it under `name`.
    """

    name: str
    rate: Annotated[float, Meta(gt=0, lt=1)]
    whole_examples: bool = False
