"""Faults of dropout: of its scale, its rate, its backward pass and its generator."""

from collections.abc import Callable

from conformance import spec
from conformance.faults.fault import Fault, setting
from conformance.faults.layers import with_gradient_of
from conformance.oracle import dropout
from conformance.oracle.scope import Pass
from conformance.oracle.tensor import Tensor
from conformance.spec import Array

_dropped = dropout.dropped.original


def _unscaled(_: spec.Dropout, x: Tensor, kept: Array) -> Tensor:
    return x * kept.astype(float)


def _unmasked_backward(layer: spec.Dropout, x: Tensor, kept: Array) -> Tensor:
    return with_gradient_of(_dropped(layer, x, kept), x)


def _unscaled_backward(layer: spec.Dropout, x: Tensor, kept: Array) -> Tensor:
    return with_gradient_of(_dropped(layer, x, kept), _unscaled(layer, x, kept))


def _seeded_without(**forgotten: object) -> Callable[[spec.Dropout, Pass], str]:
    return lambda layer, place: dropout.seed.original(layer, place._replace(**forgotten))  # type: ignore[arg-type]


FAULTS = {
    "dropout-unscaled": Fault("dropout does not scale what it keeps", {dropout.dropped: _unscaled}),
    "dropout-off": Fault(
        "dropout does nothing, as in evaluation",
        {dropout.keep_rate: lambda _: 1.0, dropout.dropped: _unscaled},
    ),
    "dropout-keeps-its-rate": Fault(
        "dropout keeps the share that it should drop", {dropout.keep_rate: lambda layer: layer.rate}
    ),
    "dropout-backward-unmasked": Fault(
        "the backward pass skips dropout", {dropout.dropped: _unmasked_backward}
    ),
    "dropout-backward-unscaled": Fault(
        "dropout's backward pass masks but does not scale", {dropout.dropped: _unscaled_backward}
    ),
    "mask-repeats-each-step": Fault(
        "every step draws the same dropout mask", {dropout.seed: _seeded_without(step="")}
    ),
    "mask-repeats-each-micro-batch": Fault(
        "the micro-batches of a step draw the same dropout mask",
        {dropout.seed: _seeded_without(micro_batch=0)},
        when="data.micro_batches",
    ),
    "mask-repeats-each-rank": Fault(
        "data-parallel ranks draw the same dropout mask", {dropout.seed: _seeded_without(rank=0)}, ranks=2
    ),
    "mask-repeats-each-layer": Fault(
        "layers draw their dropout masks from one key", {dropout.seed: lambda _, place: str(place)}
    ),
    "depth-drops-elements": Fault(
        "stochastic depth drops elements, not whole examples",
        change=setting(spec.Dropout, whole_examples=False),
    ),
}
