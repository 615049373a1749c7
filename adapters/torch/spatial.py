"""The layers on images that take more than one line."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from conformance import spec
from conformance.adapter import Unsupported


class SamePadded(nn.Module):
    """torch's own "same" needs stride 1."""

    def __init__(self, layer: spec.Conv, conv: nn.Module) -> None:
        super().__init__()
        self.spec, self.conv = layer, conv

    def forward(self, x: Tensor) -> Tensor:
        padding = self.spec.windows(tuple(x.shape[2:])).padding
        output: Tensor = self.conv(functional.pad(x, [cells for axis in reversed(padding) for cells in axis]))
        return output


class FlatBatchNorm(nn.BatchNorm1d):
    """torch has none for more than three spatial axes, so they become one."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(2)).view_as(x)


def batch_norm(c: spec.BatchNorm, shape: spec.Shape) -> nn.Module:
    kind = FlatBatchNorm if len(shape) > 5 else nd("BatchNorm", shape[2:] or (1,))
    module: nn.Module = kind(c.features, c.eps, c.momentum)
    return module.train(not c.frozen)


def nd(name: str, axes: tuple[int, ...]) -> Any:
    return getattr(nn, f"{name}{len(axes)}d")


def conv(c: spec.Conv) -> nn.Module:
    conv = partial(nd("Conv", c.kernel), c.inputs, c.outputs, c.kernel, c.stride)
    options = {"dilation": c.dilation, "groups": c.groups, "bias": c.bias}
    if c.padding == "same" and c.stride > 1:
        return SamePadded(c, conv(**options))
    module: nn.Module = conv(c.padding, **options)
    return module


def resize(c: spec.Resize) -> Callable[[Tensor], Tensor]:
    if len(c.size) != 2 and (c.antialias or c.method == "cubic"):
        raise Unsupported("interpolate is cubic or antialiased over two axes only")
    if c.method == "nearest":
        return partial(functional.interpolate, size=c.size)
    mode = ("", "bi", "tri")[len(c.size) - 1] + c.method
    return partial(
        functional.interpolate, size=c.size, mode=mode, align_corners=c.align_corners, antialias=c.antialias
    )
