"""Normalisation layers."""

import math
from collections.abc import Iterator

from conformance.errors import InputError
from conformance.spec.base import Fraction, Positive, Shape, Size
from conformance.spec.layers.base import BaseLayer, weight_and_bias


class _Norm(BaseLayer, frozen=True):
    name: str
    features: Size
    eps: Positive = 1e-5

    def param_shapes(self) -> dict[str, Shape]:
        return weight_and_bias(self.name, (self.features,), self.features)

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, -1 if isinstance(self, LayerNorm | RMSNorm) else 1, self.features)
        return shape


class BatchNorm(_Norm, frozen=True):
    """Normalises each channel over the batch, and tracks its mean and unbiased variance.

    `momentum` is the weight of the new statistic. If `frozen`, it uses the tracked ones and leaves them be.
    """

    momentum: Fraction = 0.1
    frozen: bool = False

    def buffer_shapes(self) -> dict[str, Shape]:
        return {
            f"{self.name}.running_mean": (self.features,),
            f"{self.name}.running_var": (self.features,),
            f"{self.name}.num_batches_tracked": (),
        }

    def output_shape(self, shape: Shape) -> Shape:
        self._expect(shape, 1, self.features)
        if math.prod(shape) == self.features and not self.frozen:
            raise InputError(f"{self!r} needs more than one value per feature; its input has shape {shape}")
        return shape


class LayerNorm(_Norm, frozen=True):
    """Normalises over the last axis, with a gain and a bias."""


class RMSNorm(_Norm, frozen=True):
    """Divides by the root mean square of the last axis, with a gain and no bias."""

    def param_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.features,)}


class GroupNorm(_Norm, frozen=True):
    """Normalises each example over each group of channels, with a gain and a bias per channel."""

    groups: Size = 1

    def _problems(self) -> Iterator[str]:
        if self.features % self.groups:
            yield f"{self.groups} groups do not divide {self.features} features"
