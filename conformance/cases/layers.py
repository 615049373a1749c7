"""Each layer and loss, in the smallest net that trains through it."""

from collections.abc import Iterator

from conformance import spec
from conformance.cases.nets import MLP, Net, transformer_block
from conformance.spec import Case, Data

_IMAGES = Data((5, 4, 7, 6))
_SIGNALS = Data((5, 4, 10))
_SEQUENCES = Data((4, 5, 12))
_ROWS = Data((8, 7))
_CLASS_WEIGHTS = (0.5, 2.0, 1.0, 3.0, 0.25)


def _net(data: Data, *layers: spec.Layer) -> Net:
    return Net(layers, data, spec.MSE())


def _after_conv(*layers: spec.Layer) -> Net:
    return _net(_IMAGES, spec.Conv("conv", 4, 6, (1, 1)), *layers)


def _after_conv1d(layer: spec.Layer) -> Net:
    return _net(_SIGNALS, spec.Conv("conv", 4, 3, (1,)), layer)


def _after_linear(layer: spec.Layer, data: Data = _ROWS, *, bias: bool = True) -> Net:
    return _net(data, spec.Linear("fc", 7, 19, bias), layer)


def _low_variance(layer: spec.Layer) -> Net:
    """The variance is about eps, so where eps goes shows."""
    return _after_linear(layer, Data((8, 7), scale=3e-3), bias=False)


def _on_ties(layer: spec.Layer) -> Net:
    """Straight on whole numbers, which no rounding has touched."""
    return _net(Data((5, 2, 4, 6), whole_numbers=True), layer, spec.Conv("conv", 2, 3, (1, 1)))


_NETS: dict[str, Net] = {
    "linear/plain": _net(_ROWS, spec.Linear("fc", 7, 19)),
    "linear/no-bias": _net(_ROWS, spec.Linear("fc", 7, 19, bias=False)),
    "linear/square": _net(Data((8, 9)), spec.Linear("fc", 9, 9)),
    "linear/sequences": _net(_SEQUENCES, spec.Linear("fc", 12, 7)),
    "linear/large": _net(Data((67, 131)), spec.Linear("fc", 131, 129)),
    "conv/plain": _net(_IMAGES, spec.Conv("conv", 4, 5, (3, 2))),
    "conv/strided": _net(_IMAGES, spec.Conv("conv", 4, 5, (3, 2), stride=2)),
    "conv/padded": _net(_IMAGES, spec.Conv("conv", 4, 5, (3, 3), padding=2)),
    "conv/dilated": _net(_IMAGES, spec.Conv("conv", 4, 5, (3, 2), dilation=2)),
    "conv/grouped": _net(_IMAGES, spec.Conv("conv", 4, 6, (3, 2), groups=2)),
    "conv/depthwise": _net(_IMAGES, spec.Conv("conv", 4, 4, (3, 3), padding=1, groups=4)),
    "conv/same": _net(_IMAGES, spec.Conv("conv", 4, 5, (3, 2), padding="same")),
    "conv/same-strided": _net(_IMAGES, spec.Conv("conv", 4, 5, (3, 3), stride=2, padding="same")),
    "conv/1d": _net(_SIGNALS, spec.Conv("conv", 4, 5, (3,), stride=2, padding=1)),
    "conv/transposed": _net(_IMAGES, spec.ConvTranspose("conv", 4, 3, (3, 2))),
    "conv/transposed-strided": _net(_IMAGES, spec.ConvTranspose("conv", 4, 3, (4, 3), stride=2, padding=1)),
    "conv/large": _net(Data((4, 32, 14, 13)), spec.Conv("conv", 32, 40, (3, 3), padding=1)),
    "pool/max": _after_conv(spec.MaxPool((2, 2), 2)),
    "pool/max-padded": _after_conv(spec.MaxPool((3, 3), 2, padding=1)),
    "pool/max-ceil": _after_conv(spec.MaxPool((3, 3), 2, ceil_mode=True)),
    "pool/avg": _after_conv(spec.AvgPool((2, 2), 2)),
    "pool/avg-padded": _after_conv(spec.AvgPool((3, 3), 2, padding=1)),
    "pool/avg-padding-uncounted": _after_conv(spec.AvgPool((3, 3), 2, padding=1, count_padding=False)),
    "pool/avg-ceil": _after_conv(spec.AvgPool((3, 3), 2, ceil_mode=True)),
    "pool/avg-ceil-padded": _after_conv(spec.AvgPool((3, 3), 2, padding=1, ceil_mode=True)),
    "pool/avg-ceil-1d": _after_conv1d(spec.AvgPool((3,), 2, ceil_mode=True)),
    "pool/adaptive": _after_conv(spec.AdaptiveAvgPool((3, 4))),
    "pool/global": _after_conv(spec.AdaptiveAvgPool((1, 1))),
    "flatten/images": _after_conv(spec.AvgPool((3, 3), 3), spec.Flatten(), spec.Linear("fc", 24, 5)),
    "batchnorm/rows": _after_linear(spec.BatchNorm("bn", 19)),
    "batchnorm/images": _after_conv(spec.BatchNorm("bn", 6)),
    "batchnorm/settings": _after_conv(spec.BatchNorm("bn", 6, eps=1e-2, momentum=0.3)),
    "batchnorm/frozen": _after_conv(spec.BatchNorm("bn", 6, frozen=True)),
    "batchnorm/low-variance": _low_variance(spec.BatchNorm("bn", 19)),
    "batchnorm/large-mean": _net(Data((5, 4, 7, 6), mean=100.0), spec.BatchNorm("bn", 4)),
    "layernorm/rows": _after_linear(spec.LayerNorm("ln", 19)),
    "layernorm/eps": _after_linear(spec.LayerNorm("ln", 19, eps=1e-2)),
    "layernorm/low-variance": _low_variance(spec.LayerNorm("ln", 19)),
    "layernorm/large-mean": _net(Data((8, 19), mean=100.0), spec.LayerNorm("ln", 19)),
    "rmsnorm/rows": _after_linear(spec.RMSNorm("norm", 19)),
    "rmsnorm/low-variance": _low_variance(spec.RMSNorm("norm", 19)),
    "groupnorm/images": _after_conv(spec.GroupNorm("norm", 6, groups=2)),
    "groupnorm/per-channel": _after_conv(spec.GroupNorm("norm", 6, eps=1e-2, groups=6)),
    "activation/relu": _after_linear(spec.ReLU()),
    "activation/leaky-relu": _after_linear(spec.LeakyReLU()),
    "activation/leaky-relu-slope": _after_linear(spec.LeakyReLU(0.25)),
    "activation/gelu": _after_linear(spec.GELU()),
    "activation/gelu-tanh": _after_linear(spec.GELU(tanh=True)),
    "activation/silu": _after_linear(spec.SiLU()),
    "activation/tanh": _after_linear(spec.Tanh()),
    "activation/sigmoid": _after_linear(spec.Sigmoid()),
    "kink/relu": _on_ties(spec.ReLU()),
    "kink/leaky-relu": _on_ties(spec.LeakyReLU(0.25)),
    "kink/max-pool": _on_ties(spec.MaxPool((2, 2), 2)),
    "embedding/repeated-ids": _net(Data((6, 4)), spec.Embedding("table", 11, 7), spec.Linear("fc", 7, 3)),
    "embedding/positions": _net(
        Data((6, 4)), spec.Embedding("table", 11, 7), spec.Positions("positions", 4, 7)
    ),
    "attention/plain": _net(_SEQUENCES, spec.Attention("attn", 12, 3)),
    "attention/causal": _net(_SEQUENCES, spec.Attention("attn", 12, 2, causal=True)),
    "attention/padded": _net(_SEQUENCES, spec.Attention("attn", 12, 2, padded=True)),
    "attention/causal-padded": _net(_SEQUENCES, spec.Attention("attn", 12, 2, causal=True, padded=True)),
    "attention/rotary": _net(_SEQUENCES, spec.Attention("attn", 12, 2, causal=True, rotary_base=100.0)),
    "recurrent/lstm": _net(Data((4, 5, 3)), spec.LSTM("lstm", 3, 7)),
    "recurrent/lstm-inside": _net(
        _SEQUENCES, spec.Linear("fc1", 12, 6), spec.LSTM("lstm", 6, 5), spec.Linear("fc2", 5, 3)
    ),
    "recurrent/gru": _net(Data((4, 5, 3)), spec.GRU("gru", 3, 7)),
    "residual/mlp": _net(
        _ROWS, spec.Residual((spec.Linear("up", 7, 19), spec.GELU(), spec.Linear("down", 19, 7)))
    ),
    "residual/projected": _net(
        _IMAGES,
        spec.Residual((spec.Conv("conv", 4, 5, (3, 3), 2, 1),), (spec.Conv("skip", 4, 5, (1, 1), 2),)),
    ),
    "residual/transformer": _net(_SEQUENCES, *transformer_block("block", 12)),
}

# One operator each, for the modes that shard it. "uneven" has sizes that two and four do not divide.
_OPERATORS: dict[str, Net] = {
    "linear": _net(Data((8, 12)), spec.Linear("op", 12, 20)),
    "linear-uneven": _net(Data((7, 11)), spec.Linear("op", 11, 19)),
    "conv": _net(Data((8, 4, 5, 6)), spec.Conv("op", 4, 12, (3, 2))),
    "conv-uneven": _net(Data((7, 7, 5, 6)), spec.Conv("op", 7, 11, (3, 2))),
    "embedding": _net(Data((8, 3)), spec.Embedding("op", 20, 12)),
    "embedding-uneven": _net(Data((7, 3)), spec.Embedding("op", 19, 11)),
    "attention": _net(Data((8, 5, 12)), spec.Attention("op", 12, 4, causal=True)),
    "attention-uneven": _net(Data((7, 5, 21)), spec.Attention("op", 21, 7, causal=True)),
}

_LOSSES: dict[str, spec.Loss] = {
    "cross-entropy": spec.CrossEntropy(),
    "label-smoothing": spec.CrossEntropy(label_smoothing=0.1),
    "ignored-labels": spec.CrossEntropy(ignore_index=-100),
    "class-weights": spec.CrossEntropy(class_weights=_CLASS_WEIGHTS),
    "smoothed-ignored": spec.CrossEntropy(0.1, -100),
    "smoothed-ignored-weighted": spec.CrossEntropy(0.1, -100, _CLASS_WEIGHTS),
    "mse": spec.MSE(),
    "bce": spec.BCEWithLogits(),
    "huber": spec.Huber(),
    "huber-delta": spec.Huber(0.4),
}


def cases() -> Iterator[Case]:
    yield from (net.case(name) for name, net in _NETS.items())
    yield from (net.case(f"operator/{name}", steps=2) for name, net in _OPERATORS.items())
    yield from (MLP.case(f"loss/{name}", loss=loss) for name, loss in _LOSSES.items())
    # An axis of length 1 is easily squeezed away, and broadcasting then hides that.
    single = Net((spec.Linear("fc", 7, 5),), Data((11, 1, 7)))
    yield single.case("loss/one-position", loss=_LOSSES["ignored-labels"], steps=2)
    # Logits this large overflow an exponential that is not shifted first.
    steep = Net((spec.Linear("fc", 7, 5),), Data((11, 7), scale=60.0))
    yield steep.case("loss/cross-entropy-large-logits")
    yield steep.case("loss/bce-large-logits", loss=spec.BCEWithLogits())
