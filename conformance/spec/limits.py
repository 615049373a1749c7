"""How large a case may be. Past a limit it is refused at once, instead of filling the memory."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from conformance.spec import layers
from conformance.spec.base import Shape
from conformance.spec.layers.graph import Layer, Model, branches_of
from conformance.spec.losses import CTC, Loss
from conformance.spec.wiring import tables_of_input

MOST_VALUES = 100_000_000  # weights and what the layers compute, over all steps
MOST_PASSES = 10_000  # steps times micro-batches
MOST_LAYERS, MOST_NESTED, MOST_AXES = 1_000, 32, 16
MOST_STEPS_DONE = 10**7  # PyTorch and MegEngine count in float32, which stops at 2²⁴
MOST_SCHEDULED = 10**6  # PyTorch gets to a place in a schedule only step by step
MOST_ITERATIONS = 100


def over(amount: int, limit: int, what: str) -> Iterator[str]:
    if amount > limit:
        yield f"{amount:,} {what} are over the limit of {limit:,}"


def structure_problems(model: Model) -> Iterator[str]:
    """Without recursion, and stopping early: a few lines of Python can nest a billion layers."""
    waiting, count = [(layer, 0) for layer in model], 0
    while waiting:
        (layer, depth), count = waiting.pop(), count + 1
        if count > MOST_LAYERS:
            yield f"the model is over the limit of {MOST_LAYERS:,} layers"
            return
        if depth > MOST_NESTED:
            yield f"layers are nested deeper than the limit of {MOST_NESTED}"
            return
        waiting += [(inner, depth + 1) for inner in _inside(layer)]


def values_per_step(model: Model, shape: Shape, loss: Loss) -> int:
    total = sum(map(math.prod, layers.param_shapes(model).values())) + math.prod(shape)
    for layer, given in layers.calls(model, shape):
        output = layer.output_shape(given)
        total += math.prod(output) + _on_the_way(layer, given, output)
    if isinstance(loss, CTC):  # three ways into each state at each frame, and a label for each frame at most
        examples, frames, classes = layers.output_shape(model, shape)
        total += examples * (2 * frames + 1) * (3 * frames + classes)
    return total


def longest_running_sum(model: Model, shape: Shape) -> int:
    """The most terms that kernels are known to add one by one: parts of a gradient, or cells of a window."""

    def parts(layer: Layer, given: Shape) -> int:
        match layer:
            case layers.Conv() | layers.ConvTranspose():
                return given[0]
            case layers.LayerNorm():
                return math.prod(given[:-1])
            case layers.Embedding():  # ids are drawn evenly, so few rows have twice their share
                rows = min(table.rows for table in (layer, *tables_of_input(model)))
                return math.prod(given) * min(2, rows) // rows
            case layers.EmbeddingBags(tables):
                return given[0] * max(table.longest for table in tables)
            case layers.AdaptiveAvgPool(size) if len(size) == 3:
                return math.prod(-(-old // new) for old, new in zip(given[2:], size, strict=True))
        return 0

    return max((parts(*call) for call in layers.calls(model, shape)), default=0)


def _inside(layer: Layer) -> Model:
    return (layer.layer,) if isinstance(layer, layers.Unused) else tuple(chain(*branches_of(layer)))


def _on_the_way(layer: Layer, shape: Shape, output: Shape) -> int:
    """What the oracle holds besides a layer's output, where that can be far more."""
    match layer:
        case layers.Conv() | layers.MaxPool() | layers.AvgPool():  # every window
            return math.prod((*shape[:2], *output[2:], *layer.kernel))
        case layers.ConvTranspose():
            return math.prod((*output[:2], *shape[2:], *layer.kernel))
        case layers.Attention():  # the scores
            return shape[0] * layer.heads * shape[1] ** 2
        case layers.Branches(branches, layers.Attend()):
            examples, length, heads, _ = layers.output_shape(branches[0], shape)
            return examples * heads * length**2
        case layers.Branches(branches, layers.GridSample()):  # each point's weight for each row and column
            examples, channels, height, width = layers.output_shape(branches[0], shape)
            return examples * math.prod(output[2:]) * (channels * height + height + width)
        case layers.Resize():  # each axis's weights, and the image on its way
            sizes = list(zip(shape[2:], layer.size, strict=True))
            return sum(map(math.prod, sizes)) + math.prod((*shape[:2], *map(max, sizes)))
        case layers.Scatter():  # every place is as full as the fullest
            return math.prod(output) * max(Counter(layer.indices).values())
        case layers.Experts():  # each of them on every token
            return math.prod(shape[:-1]) * layer.experts * (3 * layer.hidden + layer.width)
        case layers.EmbeddingBags():
            return shape[0] * sum(table.longest * table.width for table in layer.tables)
    return 0
