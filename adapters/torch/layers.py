"""The module for each layer that holds no others, and for each join."""

from collections.abc import Callable
from functools import partial, reduce
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from conformance import spec
from conformance.adapter import Unsupported

from .attention import Attend, Attention, rotate
from .bags import Bags
from .dropout import Dropout
from .experts import Experts
from .spatial import conv, nd, resize


class Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Tensor:
        return self.function(*arguments)


class Learned(nn.Module):
    def __init__(self, layer: spec.Learned) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(layer.shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.expand(len(x), *self.weight.shape)


class Positions(nn.Embedding):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(torch.arange(x.shape[1], device=x.device))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM | nn.GRU], layer: spec.LSTM | spec.GRU) -> None:
        super().__init__()
        self.rnn = kind(layer.inputs, layer.hidden, batch_first=True)
        nn.init.zeros_(self.rnn.get_parameter("bias_hh_l0")).requires_grad_(False)  # the spec has one bias

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.rnn(x)[0]
        return output


def _fp8_linear(c: spec.Fp8Linear) -> nn.Module:
    if c.history:
        raise Unsupported("torchao's float8 training has no delayed scaling")
    if not find_spec("torchao"):
        raise Unsupported(
            "torch._scaled_mm has no gradient, and torchao, which trains with it, is not installed"
        )
    from torchao.float8 import convert_to_float8_training

    module: nn.Module = convert_to_float8_training(nn.Linear(c.inputs, c.outputs, c.bias))
    return module


def _index(c: spec.Gather | spec.Scatter, x: Tensor) -> Tensor:
    """The indices along their axis, and the same along all others."""
    return (
        torch.tensor(c.indices, device=x.device)
        .expand(*x.movedim(c.axis, -1).shape[:-1], -1)
        .movedim(-1, c.axis)
    )


def _scatter(c: spec.Scatter, x: Tensor) -> Tensor:
    zeros = x.new_zeros(c.output_shape(tuple(x.shape)))
    return zeros.scatter_reduce(
        c.axis, _index(c, x), x, "amax" if c.reduce == "max" else c.reduce, include_self=False
    )


LAYERS: dict[type, Callable[[Any], nn.Module]] = {
    spec.Linear: lambda c: nn.Linear(c.inputs, c.outputs, c.bias),
    spec.Fp8Linear: _fp8_linear,
    spec.Conv: conv,
    spec.ConvTranspose: lambda c: nd("ConvTranspose", c.kernel)(
        c.inputs, c.outputs, c.kernel, c.stride, c.padding
    ),
    spec.Embedding: lambda c: nn.Embedding(
        c.rows, c.width, c.padding_idx, scale_grad_by_freq=c.scale_grad_by_freq, sparse=c.sparse
    ),
    spec.EmbeddingBags: Bags,
    spec.Positions: lambda c: Positions(c.length, c.width),
    spec.Learned: Learned,
    spec.Attention: Attention,
    spec.Rotary: lambda c: Function(partial(rotate, base=c.base)),
    spec.Experts: Experts,
    spec.LSTM: partial(Recurrent, nn.LSTM),
    spec.GRU: partial(Recurrent, nn.GRU),
    spec.LayerNorm: lambda c: nn.LayerNorm(c.features, c.eps),
    spec.RMSNorm: lambda c: nn.RMSNorm(c.features, c.eps),
    spec.GroupNorm: lambda c: nn.GroupNorm(c.groups, c.features, c.eps),
    spec.MaxPool: lambda c: nd("MaxPool", c.kernel)(c.kernel, c.stride, c.padding, ceil_mode=c.ceil_mode),
    spec.AvgPool: lambda c: nd("AvgPool", c.kernel)(
        c.kernel, c.stride, c.padding, c.ceil_mode, c.count_padding
    ),
    spec.AdaptiveAvgPool: lambda c: nd("AdaptiveAvgPool", c.size)(c.size),
    spec.AdaptiveMaxPool: lambda c: nd("AdaptiveMaxPool", c.size)(c.size),
    spec.Resize: lambda c: Function(resize(c)),
    spec.ReLU: lambda _: nn.ReLU(),
    spec.LeakyReLU: lambda c: nn.LeakyReLU(c.slope),
    spec.GELU: lambda c: nn.GELU("tanh" if c.tanh else "none"),
    spec.SiLU: lambda _: nn.SiLU(),
    spec.Tanh: lambda _: nn.Tanh(),
    spec.Sigmoid: lambda _: nn.Sigmoid(),
    spec.Scale: lambda c: Function(lambda x: x * c.factor),
    spec.SoftCap: lambda c: Function(lambda x: c.cap * torch.tanh(x / c.cap)),
    spec.Dropout: Dropout,
    spec.Flatten: lambda _: nn.Flatten(),
    spec.Reshape: lambda c: Function(lambda x: x.reshape(*x.shape[: c.axis], *c.shape)),
    spec.Transpose: lambda c: Function(lambda x: x.transpose(c.first, c.second)),
    spec.Slice: lambda c: Function(lambda x: x.narrow(c.axis, c.start, c.stop - c.start)),
    spec.Gather: lambda c: Function(lambda x: x.gather(c.axis, _index(c, x))),
    spec.Scatter: lambda c: Function(partial(_scatter, c)),
    spec.Mean: lambda c: Function(lambda x: x.mean(c.axis)),
    spec.Sum: lambda c: Function(lambda x: x.sum(c.axis)),
}
JOINS: dict[type, Callable[[Any], nn.Module]] = {
    spec.Add: lambda _: Function(lambda parts, _: reduce(torch.add, parts)),
    spec.Multiply: lambda _: Function(lambda parts, _: reduce(torch.mul, parts)),
    spec.Concat: lambda c: Function(lambda parts, _: torch.cat(parts, c.axis)),
    spec.Attend: Attend,
    spec.GridSample: lambda c: Function(
        lambda parts, _: functional.grid_sample(parts[0], parts[1], "bilinear", c.padding, c.align_corners)
    ),
}
