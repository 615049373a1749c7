"""How a model's layers are put together: what that asks of a batch, and what can be wrong with it."""

from collections import Counter
from collections.abc import Iterator

from conformance.spec.base import Shape
from conformance.spec.layers import (
    GELU,
    Attention,
    Branches,
    Conv,
    ConvTranspose,
    Dropout,
    Embedding,
    Experts,
    Flatten,
    Fp8Linear,
    Layer,
    LeakyReLU,
    Linear,
    Model,
    ReLU,
    Reshape,
    Scale,
    Shared,
    Sigmoid,
    SiLU,
    Tanh,
    Unused,
    calls,
)
from conformance.spec.layers.graph import all_layers, input_readers, param_shapes


def wiring_problems(model: Model) -> Iterator[str]:
    layers, shapes = all_layers(model), param_shapes(model)
    unused = inside(model, Unused)
    # A layer in a Shared within a Shared counts once.
    shared = Counter(layer for each in _outermost_shared(layers) for layer in all_layers(each.body))
    own = Counter(layers) - shared
    owners = Counter(name for layer in own.elements() for name in layer.param_shapes())
    for name in (name for name, count in owners.items() if count > 1):
        yield f"two layers own {name}; rename one, or put it in a Shared"
    for layer in shared:
        if layer.param_shapes() and (layer not in own or layer in unused):
            yield f"{layer!r} is shared, but the model calls no layer like it outside a Shared"
        if isinstance(layer, Dropout) or (isinstance(layer, Experts) and layer.balance):
            yield f"{layer!r} cannot be shared, since it has one mask or balancing loss in a pass"
        if isinstance(layer, Fp8Linear) and layer.history:
            yield f"{layer!r} cannot be shared, since a pass adds one magnitude to its history"
    masks = Counter(layer.name for layer in layers if isinstance(layer, Dropout))
    yield from (f"two Dropouts are named {name}" for name, count in masks.items() if count > 1)
    for layer in layers:
        tied = isinstance(layer, Linear) and layer.tied_to
        if tied and shapes.get(f"{tied}.weight") != (layer.outputs, layer.inputs):  # type: ignore[union-attr]
            yield f"{tied!r} has no weight that {layer!r} could share"
    readers = input_readers(model)
    tables = [layer for layer in layers if isinstance(layer, Embedding) and layer not in unused]
    if not readers:
        yield "no layer reads the input"
    if tables and readers != tables:
        yield "an Embedding looks up the input's ids, so it has to be the first layer, in every branch"


def inside(model: Model, kind: type[Layer]) -> list[Layer]:
    """The layers of this kind, and all that they hold."""
    return all_layers(tuple(layer for layer in all_layers(model) if isinstance(layer, kind)))


def tables_of_input(model: Model) -> list[Embedding]:
    """The embeddings that look up the input. With any, the input is ids."""
    return [layer for layer in input_readers(model) if isinstance(layer, Embedding)]


def ends_in_product(model: Model) -> bool:
    """If not, autocast rightly leaves the output in float32, as after a residual sum or a normalisation."""
    # Not a soft cap, since MegEngine's autocast divides in float32.
    plain = ReLU | LeakyReLU | GELU | SiLU | Tanh | Sigmoid | Scale | Flatten | Reshape | Unused
    last = next((layer for layer in reversed(model) if not isinstance(layer, plain)), None)
    return isinstance(last, Linear | Conv | ConvTranspose | Attention | Experts)


def masked_lengths(model: Model, shape: Shape) -> dict[str, set[int]]:
    """The lengths of the sequences in which attention is "padded", and of those in which it is "packed"."""
    found: dict[str, set[int]] = {}
    for layer, given in calls(model, shape):
        attention = layer.join if isinstance(layer, Branches) else layer
        for option in ("padded", "packed"):
            if getattr(attention, option, False):
                found.setdefault(option, set()).add(layer.output_shape(given)[1])
    return found


def _outermost_shared(layers: list[Layer]) -> Iterator[Shared]:
    """Of `all_layers`, in which a layer's inner ones follow it."""
    index = 0
    while index < len(layers):
        if isinstance(layer := layers[index], Shared):
            yield layer
            index += len(all_layers(layer.body))
        index += 1
