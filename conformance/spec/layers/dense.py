"""Linear layers, embeddings and learnt tensors."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta

from conformance.spec.base import Count, Shape, Size, Spec
from conformance.spec.layers.base import BaseLayer, weight_and_bias


class Linear(BaseLayer, frozen=True):
    """`x @ weight.T + bias`. With `tied_to`, it uses the weight of the layer of that name."""

    name: str
    inputs: Size
    outputs: Size
    bias: bool = True
    tied_to: str | None = None

    def param_shapes(self) -> dict[str, Shape]:
        shapes = weight_and_bias(self.name, (self.outputs, self.inputs), self.bias * self.outputs)
        if self.tied_to:
            del shapes[f"{self.name}.weight"]
        return shapes

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1, self.inputs)
        return (*shape[:-1], self.outputs)


class Fp8Linear(BaseLayer, frozen=True):
    """A `Linear` whose products take the input and the weight in e4m3, and the output's gradient in e5m2.

    Each tensor is scaled so that its largest magnitude is the format's, and rounded to the nearest code.
    With a `history` the scale is delayed: it comes from the largest of so many earlier magnitudes, and what
    exceeds that is clamped. They are the buffers `input_amax`, `weight_amax` and `gradient_amax`, which each
    pass rolls one place to the left before it overwrites the first. Scales and sums are in float32.
    """

    name: str
    inputs: Size
    outputs: Size
    bias: bool = True
    history: Count = 0

    def param_shapes(self) -> dict[str, Shape]:
        return weight_and_bias(self.name, (self.outputs, self.inputs), self.bias * self.outputs)

    def buffer_shapes(self) -> dict[str, Shape]:
        roles = ("input", "weight", "gradient") if self.history else ()
        return {f"{self.name}.{role}_amax": (self.history,) for role in roles}

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1, self.inputs)
        return (*shape[:-1], self.outputs)


class Embedding(BaseLayer, frozen=True):
    """Looks up ids, which come straight from the input. A `sparse` gradient holds only the rows looked up.

    The row `padding_idx` is read like any other, but gets no gradient. `scale_grad_by_freq` divides each
    row's gradient by how often the pass looked it up.
    """

    name: str
    rows: Size
    width: Size
    sparse: bool = False
    padding_idx: Count | None = None
    scale_grad_by_freq: bool = False

    def _problems(self) -> Iterator[str]:
        yield from _lookup_problems(self)

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.rows, self.width)}

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.width)


class Table(Spec, frozen=True):
    """A table of `EmbeddingBags`.

    The batch holds `NAME.ids`, padded to (examples, longest), `NAME.lengths`, and if the table is
    weighted `NAME.weights`. An empty bag gives zeros. The id `padding_idx` counts as absent from its bag.
    `sparse` and `scale_grad_by_freq` are as in `Embedding`.
    """

    name: str
    rows: Size
    width: Size
    pooling: Literal["sum", "mean", "weighted", "max"] = "sum"
    longest: Size = 4
    distinct_bags: Size | None = None  # examples share at most this many bags, another number each step
    sparse: bool = False
    padding_idx: Count | None = None
    scale_grad_by_freq: bool = False
    include_last_offset: bool = False  # where bags are given by offsets, one more says where the last ends

    def _problems(self) -> Iterator[str]:
        yield from _lookup_problems(self)
        if self.pooling == "max" and (self.sparse or self.scale_grad_by_freq):
            yield "max pooling goes with neither sparse nor scale_grad_by_freq"


def _lookup_problems(table: Embedding | Table) -> Iterator[str]:
    if table.padding_idx is not None and table.padding_idx >= table.rows:
        yield f"padding_idx {table.padding_idx} is none of the {table.rows} rows"
    if table.sparse and table.scale_grad_by_freq:
        yield "sparse does not go with scale_grad_by_freq"


class EmbeddingBags(BaseLayer, frozen=True):
    """Appends each table's pooled rows to the input's features."""

    tables: tuple[Table, ...]

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{table.name}.weight": (table.rows, table.width) for table in self.tables}

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 0, shape[0], ndim=2)
        return shape[0], shape[1] + sum(table.width for table in self.tables)


class Positions(BaseLayer, frozen=True):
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


class Learned(BaseLayer, frozen=True):
    """Gives its weight for each example, whatever the input is: a class token, or a layer's scale."""

    name: str
    shape: Annotated[tuple[Size, ...], Meta(min_length=1)]

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": self.shape}

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *self.shape)
