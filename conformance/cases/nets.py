"""The models that several cases share. Sizes are odd and unequal, so that tails and transposes show."""

from typing import Any, NamedTuple

from conformance.spec import (
    GELU,
    MSE,
    SGD,
    AdaptiveAvgPool,
    Attention,
    AvgPool,
    BatchNorm,
    Case,
    Conv,
    CrossEntropy,
    Data,
    Embedding,
    Flatten,
    LayerNorm,
    Linear,
    Loss,
    Model,
    Positions,
    ReLU,
    Residual,
    Tanh,
)


class Net(NamedTuple):
    model: Model
    data: Data
    loss: Loss = CrossEntropy()

    def case(self, name: str, **fields: Any) -> Case:
        defaults: dict[str, Any] = self._asdict() | {"optimizer": SGD(lr=0.1, momentum=0.9)}
        return Case(name=name, **defaults | fields)


MLP = Net((Linear("fc1", 7, 19), Tanh(), Linear("fc2", 19, 5)), Data((11, 7)))

# No biases, for Muon. One matrix is tall and one wide.
MATRICES = Net((Linear("fc1", 7, 19, bias=False), Tanh(), Linear("fc2", 19, 5, bias=False)), Data((24, 7)))

# Far more rows than ids, so that many rows go without a gradient, and some repeat.
SPARSE = Net((Embedding("table", 29, 5, sparse=True), Tanh()), Data((6, 3)), MSE())

# The convolution's bias is ahead of BatchNorm, so its true gradient is zero.
CONVNET = Net(
    (
        Conv("conv", 3, 5, (3, 2)),
        BatchNorm("bn", 5),
        GELU(),
        AvgPool((2, 2), 2),
        Flatten(),
        Linear("fc1", 30, 17),
        LayerNorm("ln", 17),
        Linear("fc2", 17, 4),
    ),
    Data((8, 3, 6, 7)),
)

# Smooth and without normalisation, with a weight of four axes.
PLAIN_CONV = Net((Conv("conv", 3, 5, (3, 2)), Tanh(), Flatten(), Linear("fc", 30, 4)), Data((8, 3, 4, 4)))


def transformer_block(name: str, width: int, **attention: Any) -> Model:
    mlp = (Linear(f"{name}.up", width, 2 * width + 2), GELU(), Linear(f"{name}.down", 2 * width + 2, width))
    return (
        Residual((LayerNorm(f"{name}.ln1", width), Attention(f"{name}.attn", width, 2, **attention))),
        Residual((LayerNorm(f"{name}.ln2", width), *mlp)),
    )


GPT = Net(
    (
        Embedding("tokens", 23, 12),
        Positions("positions", 5, 12),
        *transformer_block("block1", 12, causal=True),
        *transformer_block("block2", 12, causal=True),
        LayerNorm("ln", 12),
        Linear("head", 12, 23, bias=False, tied_to="tokens"),
    ),
    Data((4, 5)),
)


def _resnet_block(name: str, inputs: int, outputs: int, stride: int) -> Model:
    body = (
        Conv(f"{name}.conv1", inputs, outputs, (3, 3), stride, padding=1, bias=False),
        BatchNorm(f"{name}.bn1", outputs),
        ReLU(),
        Conv(f"{name}.conv2", outputs, outputs, (3, 3), padding=1, bias=False),
        BatchNorm(f"{name}.bn2", outputs),
    )
    projection = (
        Conv(f"{name}.skip", inputs, outputs, (1, 1), stride, bias=False),
        BatchNorm(f"{name}.bn3", outputs),
    )
    return Residual(body, projection if stride > 1 else ()), ReLU()


RESNET = Net(
    (
        Conv("stem", 3, 4, (3, 3), padding=1, bias=False),
        BatchNorm("bn", 4),
        ReLU(),
        *_resnet_block("block1", 4, 4, stride=1),
        *_resnet_block("block2", 4, 6, stride=2),
        AdaptiveAvgPool((1, 1)),
        Flatten(),
        Linear("fc", 6, 5),
    ),
    Data((6, 3, 5, 6)),
)

# The net of MegEngine's own one-step test, at full size.
MNISTNET = Net(
    (
        Conv("conv0", 1, 20, (5, 5)),
        BatchNorm("bn0", 20),
        ReLU(),
        AvgPool((2, 2), 2),
        Conv("conv1", 20, 20, (5, 5)),
        BatchNorm("bn1", 20),
        ReLU(),
        AvgPool((2, 2), 2),
        Flatten(),
        Linear("fc0", 320, 500),
        ReLU(),
        Linear("fc1", 500, 10),
    ),
    Data((50, 1, 28, 28)),
)
