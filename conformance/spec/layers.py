"""Layers. Their weights have PyTorch's layout, and images have their channels first."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta

from conformance.errors import InputError
from conformance.spec.base import Count, Fraction, Positive, Real, Shape, Size, Spec, parts
from conformance.spec.windows import Windows, same_padding

__all__ = [
    "GELU", "GRU", "LSTM", "AdaptiveAvgPool", "Attention", "AvgPool", "BatchNorm", "Conv", "ConvTranspose",
    "Embedding", "EmbeddingBags", "Flatten", "GroupNorm", "Layer", "LayerNorm", "LeakyReLU", "Linear",
    "MaxPool", "Model", "Positions", "RMSNorm", "ReLU", "Residual", "SiLU", "Sigmoid", "Table", "Tanh",
    "Unused", "all_layers", "buffer_shapes", "output_shape", "param_shapes", "sparse_params",
]  # fmt: skip

_PerAxis = Annotated[tuple[Size, ...], Meta(min_length=1, max_length=3)]  # of the spatial ones


class _Layer(Spec, frozen=True):
    def param_shapes(self) -> dict[str, Shape]:
        """The layer's own parameters by full name, without those of layers inside it."""
        return {}

    def buffer_shapes(self) -> dict[str, Shape]:
        return {}

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def _expect(self, shape: Shape, axis: int, size: int, ndim: int | None = None) -> None:
        if len(shape) < 2 or shape[axis] != size or ndim not in (None, len(shape)):
            raise InputError(f"{self!r} cannot take an input of shape {shape}")


def _weight_and_bias(name: str, weight: Shape, bias: int | None) -> dict[str, Shape]:
    return {f"{name}.weight": weight} | ({f"{name}.bias": (bias,)} if bias else {})


class Linear(_Layer, frozen=True):
    """`x @ weight.T + bias`. With `tied_to`, it uses the weight of the layer of that name."""

    name: str
    inputs: Size
    outputs: Size
    bias: bool = True
    tied_to: str | None = None

    def param_shapes(self) -> dict[str, Shape]:
        shapes = _weight_and_bias(self.name, (self.outputs, self.inputs), self.bias * self.outputs)
        if self.tied_to:
            del shapes[f"{self.name}.weight"]
        return shapes

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1, self.inputs)
        return (*shape[:-1], self.outputs)


class Conv(_Layer, frozen=True):
    """Convolves one axis per entry of `kernel`. "same" pads as TensorFlow does, any odd cell last."""

    name: str
    inputs: Size
    outputs: Size
    kernel: _PerAxis
    stride: Size = 1
    padding: Count | Literal["same"] = 0
    dilation: Size = 1
    groups: Size = 1
    bias: bool = True

    def _problems(self) -> Iterator[str]:
        if self.inputs % self.groups or self.outputs % self.groups:
            yield f"{self.groups} groups do not divide {self.inputs} inputs and {self.outputs} outputs"

    def param_shapes(self) -> dict[str, Shape]:
        weight = (self.outputs, self.inputs // self.groups, *self.kernel)
        return _weight_and_bias(self.name, weight, self.bias * self.outputs)

    def windows(self, size: Shape) -> Windows:
        if self.padding == "same":
            padding = same_padding(size, self.kernel, self.stride, self.dilation)
        else:
            padding = ((self.padding, self.padding),) * len(size)
        return Windows(size, self.kernel, self.stride, padding, self.dilation)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 1, self.inputs, ndim=2 + len(self.kernel))
        return (shape[0], self.outputs, *self.windows(shape[2:]).counts)


class ConvTranspose(_Layer, frozen=True):
    """A transposed convolution. Its weight is (inputs, outputs, *kernel); `padding` crops the output."""

    name: str
    inputs: Size
    outputs: Size
    kernel: _PerAxis
    stride: Size = 1
    padding: Count = 0

    def param_shapes(self) -> dict[str, Shape]:
        return _weight_and_bias(self.name, (self.inputs, self.outputs, *self.kernel), self.outputs)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 1, self.inputs, ndim=2 + len(self.kernel))
        spans = ((n - 1) * self.stride + k for n, k in zip(shape[2:], self.kernel, strict=True))
        return (shape[0], self.outputs, *(span - 2 * self.padding for span in spans))


class _Norm(_Layer, frozen=True):
    name: str
    features: Size
    eps: Positive = 1e-5

    def param_shapes(self) -> dict[str, Shape]:
        return _weight_and_bias(self.name, (self.features,), self.features)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1 if isinstance(self, LayerNorm | RMSNorm) else 1, self.features)
        return shape


class BatchNorm(_Norm, frozen=True):
    """Normalises each channel over the batch, and tracks its mean and unbiased variance.

    `momentum` is the weight of the new statistic. If `frozen`, it uses the tracked ones and leaves them be.
    """

    momentum: Fraction = 0.1
    frozen: bool = False

    def buffer_shapes(self) -> dict[str, Shape]:
        return {
            f"{self.name}.running_mean": (self.features,),
            f"{self.name}.running_var": (self.features,),
            f"{self.name}.num_batches_tracked": (),
        }

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 1, self.features)
        if math.prod(shape) == self.features and not self.frozen:
            raise InputError(f"{self!r} needs more than one value per feature; its input has shape {shape}")
        return shape


class LayerNorm(_Norm, frozen=True):
    """Normalises over the last axis, with a gain and a bias."""


class RMSNorm(_Norm, frozen=True):
    """Divides by the root mean square of the last axis, with a gain and no bias."""

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.features,)}


class GroupNorm(_Norm, frozen=True):
    """Normalises each example over each group of channels, with a gain and a bias per channel."""

    groups: Size = 1

    def _problems(self) -> Iterator[str]:
        if self.features % self.groups:
            yield f"{self.groups} groups do not divide {self.features} features"


class _Pool(_Layer, frozen=True):
    kernel: _PerAxis
    stride: Size
    padding: Count = 0
    ceil_mode: bool = False

    def _problems(self) -> Iterator[str]:
        if 2 * self.padding > min(self.kernel):
            yield f"padding {self.padding} is more than half of the kernel {self.kernel}"

    def windows(self, size: Shape) -> Windows:
        padding = ((self.padding, self.padding),) * len(size)
        return Windows(size, self.kernel, self.stride, padding, ceil_mode=self.ceil_mode)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 0, shape[0], ndim=2 + len(self.kernel))
        return (*shape[:2], *self.windows(shape[2:]).counts)


class MaxPool(_Pool, frozen=True):
    """The maximum of each window. The first of several equal maxima takes the gradient."""


class AvgPool(_Pool, frozen=True):
    """The mean of each window. Even with `count_padding`, what ceil mode adds beyond it does not count."""

    count_padding: bool = True


class AdaptiveAvgPool(_Layer, frozen=True):
    """Averages down to `size`, over windows that overlap where they cannot tile the input."""

    size: _PerAxis

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 0, shape[0], ndim=2 + len(self.size))
        return (*shape[:2], *self.size)


class ReLU(_Layer, frozen=True):
    """`max(x, 0)`, with derivative 0 at zero."""


class LeakyReLU(_Layer, frozen=True):
    """`x` above zero and `slope * x` elsewhere, so its derivative at zero is `slope`."""

    slope: Real = 0.01


class GELU(_Layer, frozen=True):
    """`x * Φ(x)`, by erf or else by the `tanh` approximation."""

    tanh: bool = False


class SiLU(_Layer, frozen=True):
    """`x * sigmoid(x)`."""


class Tanh(_Layer, frozen=True):
    """The hyperbolic tangent."""


class Sigmoid(_Layer, frozen=True):
    """`1 / (1 + exp(-x))`."""


class Flatten(_Layer, frozen=True):
    """Joins all axes but the first."""

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], math.prod(shape[1:]))


class Embedding(_Layer, frozen=True):
    """Looks up the input's ids, as the first layer. A `sparse` gradient holds only the rows looked up."""

    name: str
    rows: Size
    width: Size
    sparse: bool = False

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.rows, self.width)}

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.width)


class Table(Spec, frozen=True):
    """A table of `EmbeddingBags`.

    The batch holds `NAME.ids`, padded to (examples, longest), `NAME.lengths`, and if the table is
    weighted `NAME.weights`. An empty bag gives zeros.
    """

    name: str
    rows: Size
    width: Size
    pooling: Literal["sum", "mean", "weighted"] = "sum"
    longest: Size = 4
    distinct_bags: Size | None = None  # examples share at most this many bags, another number each step


class EmbeddingBags(_Layer, frozen=True):
    """Appends each table's pooled rows to the input's features."""

    tables: tuple[Table, ...]

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{table.name}.weight": (table.rows, table.width) for table in self.tables}

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 0, shape[0], ndim=2)
        return shape[0], shape[1] + sum(table.width for table in self.tables)


class Positions(_Layer, frozen=True):
    """Adds a learned embedding of each position to (batch, length, width)."""

    name: str
    length: Size
    width: Size

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.length, self.width)}

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 1, self.length, ndim=3)
        self._expect(shape, 2, self.width)
        return shape


class Attention(_Layer, frozen=True):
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
        return dict(param_shapes(self.projections()))

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1, self.width, ndim=3)
        return shape


class _Recurrent(_Layer, frozen=True):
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


class Residual(_Layer, frozen=True):
    """`body(x) + shortcut(x)`. An empty shortcut passes `x` on."""

    body: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = ()

    def output_shape(self, shape: Shape) -> Shape:
        body, shortcut = output_shape(self.body, shape), output_shape(self.shortcut, shape)
        if body != shortcut:
            raise InputError(f"Residual: the body gives shape {body} and the shortcut {shortcut}")
        return body


class Unused(_Layer, frozen=True):
    """A layer that the optimizer knows of, but that is never called and so gets no gradient."""

    layer: Layer


Layer = (
    Linear | Conv | ConvTranspose | Embedding | EmbeddingBags | Positions | Attention | LSTM | GRU
    | BatchNorm | LayerNorm | RMSNorm | GroupNorm
    | MaxPool | AvgPool | AdaptiveAvgPool
    | ReLU | LeakyReLU | GELU | SiLU | Tanh | Sigmoid
    | Flatten | Residual | Unused
)  # fmt: skip
"""Any layer."""
Model = tuple[Layer, ...]
"""Layers that are applied one after the other."""


def all_layers(model: Model) -> list[Layer]:
    """Every layer, nested ones included."""
    return [part for layer in model for part in parts(layer) if isinstance(part, Layer)]


@lru_cache(maxsize=64)  # the judge asks at every step
def param_shapes(model: Model) -> dict[str, Shape]:
    """The shape of each parameter, by its full name, such as `fc1.weight`."""
    return {name: shape for layer in all_layers(model) for name, shape in layer.param_shapes().items()}


def buffer_shapes(model: Model) -> dict[str, Shape]:
    """The shape of each array that is state but does not train, such as `bn.running_mean`."""
    return {name: shape for layer in all_layers(model) for name, shape in layer.buffer_shapes().items()}


def sparse_params(model: Model) -> set[str]:
    """The names of the parameters whose gradients are sparse."""
    return {f"{x.name}.weight" for x in all_layers(model) if isinstance(x, Embedding) and x.sparse}


def output_shape(model: Model, shape: Shape) -> Shape:
    """What the model makes of an input of this shape. Raises `InputError` if a layer cannot take it."""
    for layer in model:
        shape = layer.output_shape(shape)
        if min(shape) < 1:
            raise InputError(f"{layer!r} leaves nothing of its input")
    return shape
