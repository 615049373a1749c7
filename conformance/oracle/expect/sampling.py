"""Chooses the elements of a large parameter that need the ensemble's bound for their update.

Every element is replayed exactly, once. One that then lies within two roundings of its value is right
whatever the ensemble would say. The others are sampled, together with an even spread.
"""

from dataclasses import replace

import numpy as np

from conformance.oracle.expect.ensemble import Estimate, Sigma, adjusted
from conformance.spec import PRECISIONS, Array, Arrays, Case, ClipNorm, State, StepResult, sparse_params
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.spec.record import owner_of

LARGE = 4096
SPREAD = 256

Sample = dict[str, Array]  # flat indices, by parameter


def even_spread(size: int) -> Array:
    """With the first and the last element. Stored references depend on it."""
    return np.arange(SPREAD) * (size - 1) // (SPREAD - 1)


def can_be_sampled(case: Case, params: Arrays) -> list[str]:
    if isinstance(case.clip, ClipNorm):  # it ties each element to all the others
        return []
    dense = case.trainable().keys() - sparse_params(case.model)
    return [x for x in params if x in dense and params[x].size > LARGE and case.optimizer_for(x).elementwise]


@np.errstate(invalid="ignore")
def sample(case: Case, param: str, grad: Array, observed: Arrays, exact: dict[str, Estimate]) -> Array:
    doubtful = ~np.isfinite(grad.astype(np.float64))  # or the sample's step would not be skipped
    for name, (value, _) in exact.items():
        if owner_of(name) == param and name in observed and observed[name].shape == value.shape:
            doubtful |= ~(np.abs(observed[name] - value) <= 2 * _one_rounding(case, value))
            # Or a tensor that rounds in only a few places might seem to be merely handed on.
            doubtful.flat[np.flatnonzero(observed[name] != value)[:1]] = True
    doubtful.flat[even_spread(grad.size)] = True
    return np.flatnonzero(doubtful)


def shrunk(state: State, result: StepResult, chosen: Sample) -> tuple[State, StepResult]:
    def cut(param: str, x: Array) -> Array:  # with its axes, since some faults tell vectors from matrices
        return x.ravel()[chosen[param]].reshape(*(1,) * (x.ndim - 1), -1) if param in chosen and x.ndim else x

    params, averages, grads = (
        {name: cut(name, x) for name, x in each.items()}
        for each in (state.params, state.averages, result.grads)
    )
    slots = {param: {name: cut(param, x) for name, x in held.items()} for param, held in state.slots.items()}
    return replace(state, params=params, slots=slots, averages=averages), replace(result, grads=grads)


def filled_in(case: Case, name: str, value: Array, sigma: Sigma, chosen: Sample) -> Estimate:
    """The whole tensor's estimate, from the spread of its sample. What is merely handed on has none."""
    if owner_of(name) not in chosen or not value.ndim:
        return Estimate(value, sigma)

    def whole(of_sample: Array) -> Array:
        if not of_sample.any():
            return np.zeros(())
        of_all = _one_rounding(case, value)
        of_all.flat[chosen[owner_of(name)]] = of_sample
        return of_all

    return Estimate(value, adjusted(sigma, whole))


def _one_rounding(case: Case, value: Array) -> Array:
    return UNIT_ROUNDOFF[PRECISIONS[case.precision].weights] * np.abs(value)
