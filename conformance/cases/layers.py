"""Each layer and loss, in the smallest net that trains through it."""

from collections.abc import Iterator

from conformance.cases.nets import MLP, Net, transformer_block
from conformance.spec import (
    GELU,
    GRU,
    LSTM,
    MSE,
    AdaptiveAvgPool,
    Attention,
    AvgPool,
    BatchNorm,
    BCEWithLogits,
    Case,
    Conv,
    ConvTranspose,
    CrossEntropy,
    Data,
    Embedding,
    Flatten,
    GroupNorm,
    Huber,
    Layer,
    LayerNorm,
    LeakyReLU,
    Linear,
    Loss,
    MaxPool,
    Positions,
    ReLU,
    Residual,
    RMSNorm,
    Sigmoid,
    SiLU,
    Tanh,
)

_IMAGES = Data((5, 4, 7, 6))
_SIGNALS = Data((5, 4, 10))
_SEQUENCES = Data((4, 5, 12))
_ROWS = Data((8, 7))
_CLASS_WEIGHTS = (0.5, 2.0, 1.0, 3.0, 0.25)


def _net(data: Data, *layers: Layer) -> Net:
    return Net(layers, data, MSE())


def _after_conv(*layers: Layer) -> Net:
    return _net(_IMAGES, Conv("conv", 4, 6, (1, 1)), *layers)


def _after_conv1d(layer: Layer) -> Net:
    return _net(_SIGNALS, Conv("conv", 4, 3, (1,)), layer)


def _after_linear(layer: Layer, data: Data = _ROWS, *, bias: bool = True) -> Net:
    return _net(data, Linear("fc", 7, 19, bias), layer)


def _low_variance(layer: Layer) -> Net:
    """The variance is about eps, so where eps goes shows."""
    return _after_linear(layer, Data((8, 7), scale=3e-3), bias=False)


def _on_ties(layer: Layer) -> Net:
    """Straight on whole numbers, which no rounding has touched."""
    return _net(Data((5, 2, 4, 6), whole_numbers=True), layer, Conv("conv", 2, 3, (1, 1)))


_NETS: dict[str, Net] = {
    "linear/plain": _net(_ROWS, Linear("fc", 7, 19)),
    "linear/no-bias": _net(_ROWS, Linear("fc", 7, 19, bias=False)),
    "linear/square": _net(Data((8, 9)), Linear("fc", 9, 9)),
    "linear/sequences": _net(_SEQUENCES, Linear("fc", 12, 7)),
    "linear/large": _net(Data((67, 131)), Linear("fc", 131, 129)),
    "conv/plain": _net(_IMAGES, Conv("conv", 4, 5, (3, 2))),
    "conv/strided": _net(_IMAGES, Conv("conv", 4, 5, (3, 2), stride=2)),
    "conv/padded": _net(_IMAGES, Conv("conv", 4, 5, (3, 3), padding=2)),
    "conv/dilated": _net(_IMAGES, Conv("conv", 4, 5, (3, 2), dilation=2)),
    "conv/grouped": _net(_IMAGES, Conv("conv", 4, 6, (3, 2), groups=2)),
    "conv/depthwise": _net(_IMAGES, Conv("conv", 4, 4, (3, 3), padding=1, groups=4)),
    "conv/same": _net(_IMAGES, Conv("conv", 4, 5, (3, 2), padding="same")),
    "conv/same-strided": _net(_IMAGES, Conv("conv", 4, 5, (3, 3), stride=2, padding="same")),
    "conv/1d": _net(_SIGNALS, Conv("conv", 4, 5, (3,), stride=2, padding=1)),
    "conv/transposed": _net(_IMAGES, ConvTranspose("conv", 4, 3, (3, 2))),
    "conv/transposed-strided": _net(_IMAGES, ConvTranspose("conv", 4, 3, (4, 3), stride=2, padding=1)),
    "conv/large": _net(Data((4, 32, 14, 13)), Conv("conv", 32, 40, (3, 3), padding=1)),
    "pool/max": _after_conv(MaxPool((2, 2), 2)),
    "pool/max-padded": _after_conv(MaxPool((3, 3), 2, padding=1)),
    "pool/max-ceil": _after_conv(MaxPool((3, 3), 2, ceil_mode=True)),
    "pool/avg": _after_conv(AvgPool((2, 2), 2)),
    "pool/avg-padded": _after_conv(AvgPool((3, 3), 2, padding=1)),
    "pool/avg-padding-uncounted": _after_conv(AvgPool((3, 3), 2, padding=1, count_padding=False)),
    "pool/avg-ceil": _after_conv(AvgPool((3, 3), 2, ceil_mode=True)),
    "pool/avg-ceil-padded": _after_conv(AvgPool((3, 3), 2, padding=1, ceil_mode=True)),
    "pool/avg-ceil-1d": _after_conv1d(AvgPool((3,), 2, ceil_mode=True)),
    "pool/adaptive": _after_conv(AdaptiveAvgPool((3, 4))),
    "pool/global": _after_conv(AdaptiveAvgPool((1, 1))),
    "flatten/images": _after_conv(AvgPool((3, 3), 3), Flatten(), Linear("fc", 24, 5)),
    "batchnorm/rows": _after_linear(BatchNorm("bn", 19)),
    "batchnorm/images": _after_conv(BatchNorm("bn", 6)),
    "batchnorm/settings": _after_conv(BatchNorm("bn", 6, eps=1e-2, momentum=0.3)),
    "batchnorm/frozen": _after_conv(BatchNorm("bn", 6, frozen=True)),
    "batchnorm/low-variance": _low_variance(BatchNorm("bn", 19)),
    "batchnorm/large-mean": _net(Data((5, 4, 7, 6), mean=100.0), BatchNorm("bn", 4)),
    "layernorm/rows": _after_linear(LayerNorm("ln", 19)),
    "layernorm/eps": _after_linear(LayerNorm("ln", 19, eps=1e-2)),
    "layernorm/low-variance": _low_variance(LayerNorm("ln", 19)),
    "layernorm/large-mean": _net(Data((8, 19), mean=100.0), LayerNorm("ln", 19)),
    "rmsnorm/rows": _after_linear(RMSNorm("norm", 19)),
    "rmsnorm/low-variance": _low_variance(RMSNorm("norm", 19)),
    "groupnorm/images": _after_conv(GroupNorm("norm", 6, groups=2)),
    "groupnorm/per-channel": _after_conv(GroupNorm("norm", 6, eps=1e-2, groups=6)),
    "activation/relu": _after_linear(ReLU()),
    "activation/leaky-relu": _after_linear(LeakyReLU()),
    "activation/leaky-relu-slope": _after_linear(LeakyReLU(0.25)),
    "activation/gelu": _after_linear(GELU()),
    "activation/gelu-tanh": _after_linear(GELU(tanh=True)),
    "activation/silu": _after_linear(SiLU()),
    "activation/tanh": _after_linear(Tanh()),
    "activation/sigmoid": _after_linear(Sigmoid()),
    "kink/relu": _on_ties(ReLU()),
    "kink/leaky-relu": _on_ties(LeakyReLU(0.25)),
    "kink/max-pool": _on_ties(MaxPool((2, 2), 2)),
    "embedding/repeated-ids": _net(Data((6, 4)), Embedding("table", 11, 7), Linear("fc", 7, 3)),
    "embedding/positions": _net(Data((6, 4)), Embedding("table", 11, 7), Positions("positions", 4, 7)),
    "attention/plain": _net(_SEQUENCES, Attention("attn", 12, 3)),
    "attention/causal": _net(_SEQUENCES, Attention("attn", 12, 2, causal=True)),
    "attention/padded": _net(_SEQUENCES, Attention("attn", 12, 2, padded=True)),
    "attention/causal-padded": _net(_SEQUENCES, Attention("attn", 12, 2, causal=True, padded=True)),
    "attention/rotary": _net(_SEQUENCES, Attention("attn", 12, 2, causal=True, rotary_base=100.0)),
    "recurrent/lstm": _net(Data((4, 5, 3)), LSTM("lstm", 3, 7)),
    "recurrent/lstm-inside": _net(_SEQUENCES, Linear("fc1", 12, 6), LSTM("lstm", 6, 5), Linear("fc2", 5, 3)),
    "recurrent/gru": _net(Data((4, 5, 3)), GRU("gru", 3, 7)),
    "residual/mlp": _net(_ROWS, Residual((Linear("up", 7, 19), GELU(), Linear("down", 19, 7)))),
    "residual/projected": _net(
        _IMAGES, Residual((Conv("conv", 4, 5, (3, 3), 2, 1),), (Conv("skip", 4, 5, (1, 1), 2),))
    ),
    "residual/transformer": _net(_SEQUENCES, *transformer_block("block", 12)),
}

# One operator each, for the modes that shard it. "uneven" has sizes that two and four do not divide.
_OPERATORS: dict[str, Net] = {
    "linear": _net(Data((8, 12)), Linear("op", 12, 20)),
    "linear-uneven": _net(Data((7, 11)), Linear("op", 11, 19)),
    "conv": _net(Data((8, 4, 5, 6)), Conv("op", 4, 12, (3, 2))),
    "conv-uneven": _net(Data((7, 7, 5, 6)), Conv("op", 7, 11, (3, 2))),
    "embedding": _net(Data((8, 3)), Embedding("op", 20, 12)),
    "embedding-uneven": _net(Data((7, 3)), Embedding("op", 19, 11)),
    "attention": _net(Data((8, 5, 12)), Attention("op", 12, 4, causal=True)),
    "attention-uneven": _net(Data((7, 5, 21)), Attention("op", 21, 7, causal=True)),
}

_LOSSES: dict[str, Loss] = {
    "cross-entropy": CrossEntropy(),
    "label-smoothing": CrossEntropy(label_smoothing=0.1),
    "ignored-labels": CrossEntropy(ignore_index=-100),
    "class-weights": CrossEntropy(class_weights=_CLASS_WEIGHTS),
    "smoothed-ignored": CrossEntropy(0.1, -100),
    "smoothed-ignored-weighted": CrossEntropy(0.1, -100, _CLASS_WEIGHTS),
    "mse": MSE(),
    "bce": BCEWithLogits(),
    "huber": Huber(),
    "huber-delta": Huber(0.4),
}


def cases() -> Iterator[Case]:
    yield from (net.case(name) for name, net in _NETS.items())
    yield from (net.case(f"operator/{name}", steps=2) for name, net in _OPERATORS.items())
    yield from (MLP.case(f"loss/{name}", loss=loss) for name, loss in _LOSSES.items())
    # Logits this large overflow an exponential that is not shifted first.
    steep = Net((Linear("fc", 7, 5),), Data((11, 7), scale=60.0))
    yield steep.case("loss/cross-entropy-large-logits")
    yield steep.case("loss/bce-large-logits", loss=BCEWithLogits())
