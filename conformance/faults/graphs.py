"""Faults of joins, grouped attention, packing, experts and the terms that today's losses add."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.faults.layers import with_gradient_of
from conformance.oracle import attention, axes, dense, experts, losses, model
from conformance.oracle.ops import concat, exp, gather, largest, log_softmax, rounded, where
from conformance.oracle.scope import Routing, Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Array


def _shared_use_detached(layer: spec.Shared, x: Tensor, scope: Scope) -> Tensor:
    params = {name: param.detach() for name, param in scope.params.items()}
    return model.shared.original(layer, x, replace(scope, params=params))


def _gate_detached(parts: Sequence[Tensor]) -> Tensor:
    return axes.multiplied.original([parts[0].detach(), *parts[1:]])


def _mean_is_a_sum(layer: spec.Mean, x: Tensor) -> Tensor:
    return axes.averaged.original(layer, x) * x.shape[layer.axis]


def _neighbours_by_angles_of_halves(x: Tensor, base: float) -> Tensor:
    length, size = x.shape[-2:]
    angles = np.arange(length)[:, None] * np.tile(base ** -(np.arange(size // 2) / (size // 2)), 2)
    turned = gather(x, np.arange(size) ^ 1) * np.tile([-1.0, 1.0], size // 2)
    return rounded(x * np.cos(angles) + turned * np.sin(angles))


def _cap_after_mask(join: spec.Attend, scores: Tensor, visible: Tensor) -> Tensor:
    if not join.soft_cap:
        return attention.attention_weights.original(join, scores, visible)
    return rounded(exp(log_softmax(where(visible, dense.soft_cap(scores, join.soft_cap), -join.soft_cap))))


def _softmax_in_float32(join: spec.Attend, scores: Tensor, visible: Tensor) -> Tensor:
    def narrow(value: Any) -> Any:
        xp, terms = scores.xp, scores.shape[-1]
        return scores.arithmetic.rounded(
            xp.astype(xp.astype(value, xp.float32), value.dtype), terms, "float32"
        )

    def narrowed(x: Tensor) -> Tensor:
        return x.derive(narrow(x.value), (x, narrow))

    capped = narrowed(dense.soft_cap(scores, join.soft_cap) if join.soft_cap else scores)
    peak = largest(where(visible, capped, -math.inf), -1)
    powers = where(visible, narrowed(exp(narrowed(where(visible, capped - peak, 0)))), 0)
    return narrowed(powers / narrowed(powers.sum(-1)))


def _sees_the_token_before(documents: Array) -> Array:
    following = np.concatenate([documents[:, 1:], documents[:, -1:]], axis=1)
    return np.asarray(
        attention.same_document.original(documents) | (documents[:, :, None] == following[:, None, :])
    )


def _over_capacity_dropped(layer: spec.Experts, probabilities: Tensor, chosen: Tensor) -> Tensor:
    tokens = chosen.shape[0]
    earlier = chosen.lift(np.tri(tokens, k=-1)) @ chosen
    has_room = earlier < math.ceil(tokens * layer.top_k / layer.experts) - 0.5
    return where(has_room, experts.gates.original(layer, probabilities, chosen), 0)


def _divisor_detached(layer: spec.Experts, probabilities: Tensor, chosen: Tensor) -> Tensor:
    gates, kept = experts.gates.original(layer, probabilities, chosen), probabilities * chosen
    return with_gradient_of(gates, kept / kept.sum(-1).detach()) if layer.normalized else gates


def _balance_pooled(routings: list[Routing]) -> list[Tensor]:
    if len({layer.experts for layer, _, _ in routings}) == 1:
        layers, probabilities, chosen = zip(*routings, strict=True)
        routings = [(layers[0], concat(probabilities, 0), concat(chosen, 0))]
    return experts.balancing_losses.original(routings)


def _z_of_ignored_labels(logits: Tensor, counted: Array) -> Tensor:
    return losses.z_terms.original(logits, np.ones_like(counted))


FAULTS = {
    "shared-use-detached": Fault(
        "shared layers get no gradient from their second use", {model.shared: _shared_use_detached}
    ),
    "gate-detached": Fault(
        "the first factor of a product gets no gradient", {axes.multiplied: _gate_detached}, when="multiply"
    ),
    "concat-reversed": Fault(
        "branches are joined in the reverse order",
        {axes.concatenated: lambda join, parts: concat(parts[::-1], join.axis)},
    ),
    "mean-is-a-sum": Fault(
        "a mean over an axis is not divided by its length", {axes.averaged: _mean_is_a_sum}
    ),
    "scale-missing": Fault(
        "a constant factor, such as LoRA's α / r, is left out", change=setting(spec.Scale, factor=1.0)
    ),
    "rotary-base-10000": Fault(
        "the rotary base stays at 10,000, the usual default", change=setting(spec.Rotary, base=10_000.0)
    ),
    "rotary-layouts-mixed": Fault(
        "rotary embeddings pair neighbouring features, but keep the angles of paired halves",
        {attention.rotate: _neighbours_by_angles_of_halves},
    ),
    "key-heads-tiled": Fault(
        "heads of keys are tiled (0 1 0 1), not repeated (0 0 1 1)",
        {attention.key_heads: lambda queries, keys: np.arange(queries) % keys},
    ),
    "window-missing": Fault("attention ignores its window", change=setting(spec.Attend, window=None)),
    "window-one-wider": Fault(
        "attention's window holds one position more",
        change=setting(spec.Attend, lambda join: join.window, window=lambda join: join.window + 1),
    ),
    "attention-uncapped": Fault(
        "attention drops the cap on its scores, as a fused kernel would",
        change=setting(spec.Attend, soft_cap=None),
    ),
    "cap-after-mask": Fault(
        "scores are capped after the mask, so hidden keys count",
        {attention.attention_weights: _cap_after_mask},
        when="attend.soft_cap",
    ),
    "cap-without-gradient": Fault(
        "the backward pass skips a soft cap",
        {dense.soft_cap: lambda x, cap: with_gradient_of(dense.soft_cap.original(x, cap), x)},
    ),
    "cap-is-a-clamp": Fault(
        "a soft cap is a hard one",
        {dense.soft_cap: lambda x, cap: where(x > cap, cap, where(x < -cap, -cap, x))},
    ),
    "attention-softmax-in-float32": Fault(
        "attention takes its softmax in float32, even in a float64 model",
        {attention.attention_weights: _softmax_in_float32},
        when="case.precision=float64",
        rounding_only=True,
    ),
    "documents-not-masked": Fault(
        "packed documents attend to one another", change=setting(spec.Attend, packed=False)
    ),
    "document-starts-early": Fault(
        "a packed document sees the last token of the one before",
        {attention.same_document: _sees_the_token_before},
    ),
    "gates-not-normalized": Fault(
        "the chosen experts' weights do not add up to 1", change=setting(spec.Experts, normalized=False)
    ),
    "gates-always-normalized": Fault(
        "the chosen experts' weights are divided by their sum", change=setting(spec.Experts, normalized=True)
    ),
    "gates-divisor-detached": Fault(
        "the sum that the experts' weights are divided by gets no gradient",
        {experts.gates: _divisor_detached},
    ),
    "router-detached": Fault(
        "the router gets no gradient through the experts' weights",
        {experts.gates: lambda *arguments: experts.gates.original(*arguments).detach()},
    ),
    "tokens-over-capacity-dropped": Fault(
        "an expert drops the tokens beyond an even share", {experts.gates: _over_capacity_dropped}
    ),
    "gate-and-up-swapped": Fault(
        "an expert's activation is on the second half of its fused projection",
        {experts.swiglu: lambda gate, up: experts.swiglu.original(up, gate)},
    ),
    "balance-missing": Fault("the balancing loss is left out", change=setting(spec.Experts, balance=0.0)),
    "balance-detached": Fault(
        "the balancing loss is reported, but has no gradient",
        {experts.imbalance: lambda *arguments: experts.imbalance.original(*arguments).detach()},
    ),
    "balance-over-top-k": Fault(
        "the balancing loss is divided by top_k, as Megatron's is",
        {experts.imbalance: lambda layer, *others: experts.imbalance.original(layer, *others) / layer.top_k},
    ),
    "balance-pooled-over-layers": Fault(
        "the tokens of all layers share one balancing loss (as in transformers)",
        {experts.balancing_losses: _balance_pooled},
        when="experts.balance",
    ),
    "z-loss-missing": Fault("the z-loss is left out", change=setting(spec.CrossEntropy, z_loss=0.0)),
    "z-loss-of-ignored-labels": Fault(
        "the z-loss counts ignored labels too", {losses.z_terms: _z_of_ignored_labels}
    ),
}
