"""A mixture of experts. Each runs on every token here, and one that was not chosen counts for nothing."""

import math

import numpy as np

from conformance.oracle.axes import multiplied
from conformance.oracle.dense import project, silu
from conformance.oracle.formula import formula
from conformance.oracle.ops import (
    first_largest,
    largest,
    mean,
    product,
    rounded,
    softmax,
    split,
    where,
)
from conformance.oracle.scope import Routing, Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Experts

_FAVOUR = 8  # roundings, so that it outweighs the noise of each token's own probabilities


def experts(layer: Experts, x: Tensor, scope: Scope) -> Tensor:
    tokens = x.reshape(-1, layer.width)
    logits = project(tokens, scope.param(f"{layer.name}.router"))
    probabilities = softmax(logits)
    chosen = routed(_with_favourites(probabilities.detach()), layer.top_k)
    if layer.balance:
        scope.routings.append((layer, probabilities, chosen))
    weights = gates(layer, probabilities, chosen).T.reshape(layer.experts, -1, 1)
    gate_up, down = (scope.param(f"{layer.name}.{role}").T for role in ("gate_up", "down"))
    hidden = swiglu(*split(product(tokens, gate_up), 2))
    return rounded(multiplied([product(hidden, down), weights]).sum(0), layer.top_k).reshape(*x.shape)


def _with_favourites(probabilities: Tensor) -> Tensor:
    """Tokens for which all experts tie, as one of zeros, may go to any, but all go to the same."""
    even = probabilities.lift(np.full(probabilities.shape[-1], 1 / probabilities.shape[-1]))
    favour = (rounded(even) - even) * _FAVOUR
    is_tied = largest(probabilities, -1) - even < largest(abs(favour), -1)
    return where(is_tied, probabilities + favour, probabilities)


@formula
def routed(probabilities: Tensor, top_k: int) -> Tensor:
    """1 for each expert that a token goes to, and 0 for the others."""
    chosen = probabilities.detach() * 0
    for _ in range(top_k):
        chosen = where(first_largest(where(chosen > 0, -math.inf, probabilities), -1), 1, chosen)
    return chosen


@formula
def gates(layer: Experts, probabilities: Tensor, chosen: Tensor) -> Tensor:
    kept = probabilities * chosen
    return (
        rounded(kept / rounded(kept.sum(-1), layer.top_k, layer.top_k)) * chosen if layer.normalized else kept
    )


@formula
def balancing_losses(routings: list[Routing]) -> list[Tensor]:
    return [rounded(layer.balance * imbalance(layer, *routing)) for layer, *routing in routings]


@formula
def imbalance(layer: Experts, probabilities: Tensor, chosen: Tensor) -> Tensor:
    """`top_k` if the tokens are spread evenly. Only the probabilities have a gradient."""
    return layer.experts * rounded((mean(chosen, 0) * mean(probabilities, 0)).sum(), layer.experts)


@formula
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return multiplied([silu(gate), up])
