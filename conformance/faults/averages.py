"""Faults of the average of the weights."""

from collections.abc import Callable
from dataclasses import replace

from conformance.faults.fault import Fault, setting
from conformance.oracle import loop, update
from conformance.oracle.loop import Average, Tensors
from conformance.spec import EMA, Case, State

_averaged, _blended = update.averaged.original, loop.blended.original


def _with_decay(decay: Callable[[float, int], float]) -> Callable[[EMA, Average, Tensors], Average]:
    """As a function of the right one, and of this update's number."""
    return lambda ema, average, weights: _blended(
        EMA(decay(ema.decay, average.updates + 1)), average, weights
    )


def _debiased(decay: float, t: int) -> float:
    """An average from zero, over `1 - decay**t`, moves as a plain one with this decay does."""
    return 1 - (1 - decay) / (1 - decay**t) if decay < 1 else decay


def _first_blended(ema: EMA, average: Average, weights: Tensors) -> Average:
    return _blended(ema, average._replace(updates=1), weights)._replace(updates=average.updates + 1)


def _on_each_micro_batch(case: Case, average: Average, before: Tensors, after: Tensors | None) -> Average:
    for _ in case.data.micro_batches[1:]:
        average = _averaged(case, average, before, before)
    return _averaged(case, average, before, after)


def _frozen_copied(case: Case, average: Average, before: Tensors, after: Tensors | None) -> Average:
    new, trainable = _averaged(case, average, before, after), case.trainable()
    return new._replace(weights=new.weights | {k: w for k, w in (after or {}).items() if k not in trainable})


def _count_lost(state: State) -> State:
    return replace(state, counters=state.counters | {"ema_updates": 0}) if state.averages else state


def _lost(state: State) -> State:
    return _count_lost(replace(state, averages={name: state.params[name] for name in state.averages}))


FAULTS = {
    "ema-before-step": Fault(
        "the average takes the weights from before the optimizer's step",
        {
            update.averaged: lambda case, average, before, after: _averaged(
                case, average, before, after and before
            )
        },
    ),
    "ema-decay-swapped": Fault(
        "the average keeps 1 − decay of itself (as when the decay is Optax's `step_size`)",
        change=setting(EMA, decay=lambda ema: 1 - ema.decay),
    ),
    "ema-debiased": Fault(
        "the average is bias-corrected, as if it had started from zero (as optax.ema's is)",
        {loop.blended: _with_decay(_debiased)},
    ),
    "ema-decay-warms-up": Fault(
        "the decay of update t is at most (1 + t) / (10 + t)",
        {loop.blended: _with_decay(lambda decay, t: min(decay, (1 + t) / (10 + t)))},
    ),
    "ema-first-update-blended": Fault(
        "the average's first update blends with the initial weights, and does not copy (as in Optax)",
        {loop.blended: _first_blended},
    ),
    "ema-each-micro-batch": Fault(
        "under accumulation the average moves with every micro-batch",
        {update.averaged: _on_each_micro_batch},
        when="data.micro_batches",
    ),
    "ema-on-skipped-steps": Fault(
        "the average moves in a step that is skipped",
        {
            update.averaged: lambda case, average, before, after: _averaged(
                case, average, before, after or before
            )
        },
        when="injection",
    ),
    "ema-copies-frozen": Fault(
        "a frozen parameter is copied into its average", {update.averaged: _frozen_copied}, when="case.frozen"
    ),
    "resume-loses-ema": Fault(
        "after a checkpoint the average starts again from the weights", {update.restored: _lost}, when="ema"
    ),
    "resume-loses-ema-count": Fault(
        "a checkpoint restores the average but not its count, so the next update overwrites it",
        {update.restored: _count_lost},
        when="ema",
    ),
}
