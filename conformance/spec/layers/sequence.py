"""Layers over (batch, length, width): attention, recurrence and experts."""

from collections.abc import Iterator

from conformance.errors import InputError
from conformance.spec.base import NonNegative, Positive, Shape, Size
from conformance.spec.layers.base import BaseLayer
from conformance.spec.layers.dense import Linear


class Attention(BaseLayer, frozen=True):
    """Multi-head self-attention over (batch, length, width)."""

    name: str
    width: Size
    heads: Size
    causal: bool = False
    padded: bool = False  # only keys where the batch's `mask` is true are attended to
    rotary_base: Positive | None = None  # rotates feature i of a head with feature i + half

    def _problems(self) -> Iterator[str]:
        if self.width % (self.heads * (2 if self.rotary_base else 1)):
            yield f"width {self.width} does not split into {self.heads} heads (of even size, if rotary)"

    def projections(self) -> tuple[Linear, ...]:
        roles = ("query", "key", "value", "out")
        return tuple(Linear(f"{self.name}.{role}", self.width, self.width) for role in roles)

    def param_shapes(self) -> dict[str, Shape]:
        return {name: shape for each in self.projections() for name, shape in each.param_shapes().items()}

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1, self.width, ndim=3)
        return shape


class _Recurrent(BaseLayer, frozen=True):
    name: str
    inputs: Size
    hidden: Size

    def param_shapes(self) -> dict[str, Shape]:
        rows = self.hidden * (4 if isinstance(self, LSTM) else 3)
        return {
            f"{self.name}.weight_ih": (rows, self.inputs),
            f"{self.name}.weight_hh": (rows, self.hidden),
            f"{self.name}.bias": (rows,),
        }

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1, self.inputs, ndim=3)
        return (*shape[:-1], self.hidden)


class LSTM(_Recurrent, frozen=True):
    """Over (batch, length, inputs), from zeros, with one input bias. Gates: input, forget, cell, output."""


class GRU(_Recurrent, frozen=True):
    """As `LSTM`, with the gates reset, update, new. The reset applies after the hidden product."""


class Rotary(BaseLayer, frozen=True):
    """On (batch, length, heads, size), turns features i and i + size/2 by `position * base^(-2i/size)`."""

    base: Positive = 10_000.0

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 4 or shape[-1] % 2:
            raise InputError(f"{self!r} takes (batch, length, heads, an even size), not {shape}")
        return shape


class Experts(BaseLayer, frozen=True):
    """Sends each token to the `top_k` SwiGLU experts that a softmax router prefers, and sums their outputs.

    Their weights in that sum are the router's probabilities, divided by their total if `normalized`. Each
    pass adds `balance * experts * Σ (an expert's share of the tokens × its mean probability)` to its loss.
    The parameters are `router.weight`, and the stacked `gate_up.weight` and `down.weight`.
    """

    name: str
    width: Size
    hidden: Size
    experts: Size
    top_k: Size = 2
    normalized: bool = True
    balance: NonNegative = 0.0

    def _problems(self) -> Iterator[str]:
        if self.top_k > self.experts:
            yield f"a token cannot go to {self.top_k} of {self.experts} experts"

    def param_shapes(self) -> dict[str, Shape]:
        return {
            f"{self.name}.router.weight": (self.experts, self.width),
            f"{self.name}.gate_up.weight": (self.experts, 2 * self.hidden, self.width),
            f"{self.name}.down.weight": (self.experts, self.width, self.hidden),
        }

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1, self.width)
        return shape
