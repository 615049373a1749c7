"""Linear layers, embeddings and learnt tensors."""

from typing import Annotated, Literal

from msgspec import Meta

from conformance.spec.base import Shape, Size, Spec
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


class Embedding(BaseLayer, frozen=True):
    """Looks up ids, which come straight from the input. A `sparse` gradient holds only the rows looked up."""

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
