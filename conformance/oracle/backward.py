"""The first half of a step: from the weights and a batch to the loss and the gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.experts import balancing_losses
from conformance.oracle.formula import formula
from conformance.oracle.loop import Tensors, unscale
from conformance.oracle.losses import mean_loss
from conformance.oracle.model import forward
from conformance.oracle.ops import concat, rounded, rounded_gradient
from conformance.oracle.scope import Pass, Scope
from conformance.oracle.tensor import Tensor, constant, gradients, variable
from conformance.spec import Arrays, Batch, Case, MicroBatch, Model, State, injected


@dataclass(frozen=True)
class ForwardBackward:
    """What one data-parallel rank sees."""

    loss: Tensor
    output: Tensor
    input_grads: Tensors
    grads: Tensors
    buffers: Tensors
    masks: Arrays


@dataclass(frozen=True)
class _Piece:
    """One micro-batch on one rank, after the forward pass."""

    inputs: Tensors
    output: Tensor
    loss: Tensor
    weight: float
    masks: Arrays


def backward(
    case: Case, states: Sequence[State], batch: Batch, arithmetic: Arithmetic
) -> list[ForwardBackward]:
    """Splits the batch over one data-parallel rank per state."""
    ranks = range(len(states))
    params = [{name: variable(x, arithmetic) for name, x in state.params.items()} for state in states]
    buffers = [
        {name: constant(x, arithmetic) for name, x in opening_buffers(states, rank).items()} for rank in ranks
    ]
    pieces = [
        [
            _forward(case, params[rank], buffers[rank], micro, Pass(batch.label, rank, index), arithmetic)
            for index, micro in enumerate(batch.shard(case.loss, rank, len(states)).micro_batches)
        ]
        for rank in ranks
    ]
    weights = [[piece.weight for piece in local] for local in pieces]
    scale = states[0].counters.get("loss_scale", 1)
    local = [
        _differentiate(case, params[rank], buffers[rank], pieces[rank], shares(weights, rank), scale)
        for rank in ranks
    ]
    shards = []
    for rank, own in enumerate(local):
        grads = {name: all_reduce([other.grads[name] for other in local], rank) for name in own.grads}
        grads = after_backward({name: unscale(g, scale) for name, g in grads.items()})
        if batch.injection and not batch.injection.after_unscaling:
            grads = inject(batch, grads)
        shards.append(replace(own, grads=grads))
    return shards


def _forward(
    case: Case, params: Tensors, buffers: Tensors, micro: MicroBatch, place: Pass, arithmetic: Arithmetic
) -> _Piece:
    inputs = {name: variable(micro.arrays[name], arithmetic) for name in micro.differentiable()}
    scope = Scope(params, buffers, micro.arrays, inputs, place)
    x = inputs.get("input") or constant(micro.arrays["input"], arithmetic)
    if x.tracked:  # whole numbers are exact in every format, which is what lets a case sit on a kink
        x = rounded_gradient(x, 0) if case.data.whole_numbers else rounded(x)
    output = forward_pass(case.model, x, scope)
    loss, weight = mean_loss(case.loss, output, micro.arrays["target"])
    return _Piece(inputs, output, total([loss, *balancing_losses(scope.routings)]), weight, scope.masks)


def _differentiate(
    case: Case, params: Tensors, buffers: Tensors, pieces: list[_Piece], parts: list[float], scale: float
) -> ForwardBackward:
    trainable = {name: params[name] for name in case.trainable()}
    losses = [piece.loss * part for piece, part in zip(pieces, parts, strict=True)]
    found = [
        gradients(objective(loss, scale), trainable | piece.inputs)
        for loss, piece in zip(losses, pieces, strict=True)
    ]
    return ForwardBackward(
        loss=total(losses),
        output=concat([piece.output for piece in pieces], 0),
        input_grads={name: concat([each[name] / scale for each in found], 0) for name in pieces[0].inputs},
        grads={name: accumulate([each[name] for each in found]) for name in trainable if name in found[0]},
        buffers=buffers,
        masks={name: np.concatenate([piece.masks[name] for piece in pieces]) for name in pieces[0].masks},
    )


def total(terms: Sequence[Tensor]) -> Tensor:
    return rounded(sum(terms[1:], terms[0]), len(terms)) if len(terms) > 1 else terms[0]


@formula
def opening_buffers(states: Sequence[State], rank: int) -> Arrays:
    """Each rank goes on from its own running statistics."""
    return states[rank].buffers


@formula
def forward_pass(model: Model, x: Tensor, scope: Scope) -> Tensor:
    return forward(model, x, scope)


@formula
def objective(loss: Tensor, scale: float) -> Tensor:
    """What is differentiated."""
    return loss * scale


@formula
def shares(weights: list[list[float]], rank: int) -> list[float]:
    """What each of a rank's micro-batch means counts for. `weights` is by rank, then micro-batch."""
    return [weight / sum(map(sum, weights)) for weight in weights[rank]]


@formula
def accumulate(grads: list[Tensor]) -> Tensor:
    return total(grads)


@formula
def all_reduce(grads: list[Tensor], rank: int) -> Tensor:
    return total(grads)


@formula
def after_backward(grads: Tensors) -> Tensors:
    """Nothing should happen to the gradients here."""
    return grads


def inject(batch: Batch, grads: Tensors) -> Tensors:
    assert batch.injection
    g = grads[batch.injection.param]
    addend = g.lift(injected(batch.injection, g.shape))
    return {**grads, batch.injection.param: g.derive(g.value + addend.value)}
