"""Dropout, on the mask that a backend reported, or else on one of the oracle's own."""

import numpy as np

from conformance.oracle.formula import formula
from conformance.oracle.ops import rounded
from conformance.oracle.scope import Pass, Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Array, Dropout, Shape
from conformance.spec.draws import Draws


def dropout(layer: Dropout, x: Tensor, scope: Scope) -> Tensor:
    drawn = scope.batch.get(mask_name(layer))
    if drawn is None:
        uniform = Draws(seed(layer, scope.place)).uniform(drawn_shape(layer, x.shape), 0, 1)
        drawn = uniform < keep_rate(layer)
    scope.masks[layer.name] = np.broadcast_to(drawn, x.shape)
    return dropped(layer, x, drawn)


def mask_name(layer: Dropout) -> str:
    return f"mask/{layer.name}"


def drawn_shape(layer: Dropout, shape: Shape) -> Shape:
    return (shape[0], *(1,) * (len(shape) - 1)) if layer.whole_examples else shape


@formula
def seed(layer: Dropout, place: Pass) -> str:
    """Masks with different seeds are independent."""
    return f"{layer.name}/{place}"


@formula
def keep_rate(layer: Dropout) -> float:
    return 1 - layer.rate


@formula
def dropped(layer: Dropout, x: Tensor, kept: Array) -> Tensor:
    # The scale is rounded on its own, once for all elements. What is dropped is exactly zero.
    return rounded(x * rounded(x.lift(1 / (1 - layer.rate)))) * kept.astype(float)
