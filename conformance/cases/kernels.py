"""Shapes that reach the kernels of real training. A GPU leaves small tensors to plainer ones."""

from collections.abc import Iterator
from typing import Any

from conformance import spec
from conformance.cases.nets import Net
from conformance.spec import Case, Data, Kernel

# What to set for a case in each precision. Without a loss scale, gradients underflow fp16.
_FORMATS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bf16": {"precision": "bf16-autocast"},
    "fp16": {"precision": "fp16-autocast", "scaler": spec.LossScaler(scale=4096.0)},
    "bf16-weights": {"precision": "bf16", "optimizer": spec.SGD(lr=64.0)},
}


def _net(shape: spec.Shape, *layers: spec.Layer) -> Net:
    return Net(layers, Data(shape), spec.MSE())


def _attention(**options: bool) -> Net:
    """Heads of 64, and more positions than one tile of 128."""
    return _net((2, 136, 128), spec.Attention("attn", 128, 2, **options))


_CONV = _net((4, 16, 18, 14), spec.Conv("conv", 16, 32, (3, 3), padding=1))
_POOL = _net((4, 8, 9, 7), spec.Conv("conv", 8, 16, (1, 1)), spec.AvgPool((3, 3), 2, padding=1))

# Each name with the kernel that it is for, its net and its formats.
_LAYERS: dict[str, tuple[Kernel, Net, tuple[str, ...]]] = {
    "flash-attention": ("flash-attention", _attention(causal=True), ("bf16", "fp16")),
    "cudnn-attention": ("cudnn-attention", _attention(causal=True), ("bf16", "fp16")),
    "efficient-attention": ("efficient-attention", _attention(padded=True), ("float32", "fp16")),
    "layernorm": (
        "vectorised-norm",
        _net((132, 260), spec.LayerNorm("ln", 260)),
        ("float32", "bf16-weights"),
    ),
    "rmsnorm": ("vectorised-norm", _net((132, 260), spec.RMSNorm("norm", 260)), ("float32", "bf16-weights")),
    "softmax": ("wide-softmax", Net((spec.Linear("head", 8, 2051),), Data((9, 8))), ("float32", "bf16")),
    "vocabulary": ("wide-softmax", Net((spec.Linear("head", 2, 50257, False),), Data((3, 2))), ("float32",)),
    "embedding": ("sorted-embedding", _net((8, 401), spec.Embedding("table", 211, 12)), ("float32",)),
    "tensor-cores": ("tensor-cores", _net((72, 136), spec.Linear("fc", 136, 264)), ("bf16", "fp16")),
    "split-k": ("split-k", _net((16, 8192), spec.Linear("fc", 8192, 16, False)), ("bf16", "fp16")),
    "conv": ("cudnn-convolution", _CONV, ("float32", "bf16")),
}

# One weight is longer than a chunk of 65,536 elements.
_LONG = Net((spec.Linear("fc", 259, 257),), Data((5, 259)), spec.MSE())
# And another is a whole number of vectors, and of a quantiser's blocks.
_LONG_TWICE = Net((spec.Linear("even", 256, 259), *_LONG.model), Data((5, 256)), spec.MSE())
# More tensors than one launch takes, which is 252 at most.
_MANY = Net(
    tuple(spec.Residual((spec.Linear(f"fc{i}", 3, 3), spec.Tanh())) for i in range(128)), Data((5, 3))
)

_CHUNKED: dict[str, spec.Optimizer] = {
    "sgd": spec.SGD(lr=0.1, momentum=0.9, weight_decay=0.1),
    "adam": spec.Adam(lr=0.01, amsgrad=True, beta2=0.8),
    "adamw": spec.AdamW(lr=0.01, weight_decay=0.1),
    "adagrad": spec.Adagrad(lr=0.1),
}


def cases() -> Iterator[Case]:
    plain = {"optimizer": spec.SGD(lr=1.0), "steps": 1}
    for name, (kernel, net, formats) in _LAYERS.items():
        for label in formats:
            yield net.case(f"kernel/{name}-{label}", kernel=kernel, **plain | _FORMATS[label])
    # By default PyTorch leaves this to plain cores. It is for the mode `tf32`.
    yield _LAYERS["tensor-cores"][1].case("kernel/tensor-cores-float32", kernel="matrix-product", **plain)
    last = plain | {"layout": "channels-last"}
    yield _CONV.case("kernel/conv-channels-last", kernel="cudnn-convolution", **last | _FORMATS["fp16"])
    yield _POOL.case("kernel/pool-channels-last", kernel="channels-last-pooling", **last)
    for name, optimizer in _CHUNKED.items():
        net = _LONG_TWICE if name == "adamw" else _LONG
        yield net.case(f"kernel/chunks-{name}", kernel="multi-tensor", optimizer=optimizer, steps=1)
    # Clipping and the scaler's search for infinities go through all tensors too. The last launch has one.
    yield _MANY.case(
        "kernel/many-tensors",
        kernel="multi-tensor",
        optimizer=_CHUNKED["adamw"],
        clip=spec.ClipNorm(0.1),
        scaler=spec.LossScaler(scale=256.0),
        injections=(spec.Injection(2, "fc127.bias"),),
        start=spec.Start(weight_scale=0.05),
        steps=2,
    )
