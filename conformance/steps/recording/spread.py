"""Measures how far rounding moves each tensor of a step, from runs with noise in every operation."""

import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from conformance.frameworks.reruns import Rerun, Reruns
from conformance.frameworks.trial import FEW_NOISY_RUNS, MANY_NOISY_RUNS
from conformance.judge.norms import measure
from conformance.tensors.profiles import distance

_SCALED = ("forward", "gradient")


class Spread(Struct, frozen=True, omit_defaults=True):
    unit: float  # the roundoff of the step's narrowest format
    sigmas: dict[str, dict[str, float]]  # by stage and tensor; for "activation", as a share of its size
    is_smooth: bool = False  # it has no rectifier and makes no choice
    has_narrow_constants: bool = False  # which makes its float64 run no more exact than that format


def spread_of(reruns: Reruns, scale: float) -> Spread | None:
    """Nothing, if no run stays finite. `scale` is that of the loss."""
    squares: dict[tuple[str, str], float] = defaultdict(float)
    count = 0
    for seed in range(1, 1 + (MANY_NOISY_RUNS if reruns.exact.seen.near_kink else FEW_NOISY_RUNS)):
        gaps = dict(_squares(reruns.plain, noisy)) if (noisy := reruns.noisy(seed)) else {}
        del noisy
        if gaps and all(math.isfinite(x) for (stage, _), x in gaps.items() if stage in _SCALED):
            count += 1
            for place, square in gaps.items():
                squares[place] += square
    sigmas: dict[str, dict[str, float]] = defaultdict(dict)
    for (stage, name), total in squares.items():
        sigma = math.sqrt(total / count) / (scale if stage in _SCALED else 1)
        sigmas[stage] |= {name: sigma} if math.isfinite(total) else {}
    return (
        Spread(reruns.unit, dict(sigmas), not reruns.exact.seen.has_kinks, reruns.has_narrow_constants)
        if count
        else None
    )


def _squares(plain: Rerun, noisy: Rerun) -> Iterator[tuple[tuple[str, str], float]]:
    yield ("forward", "loss"), (noisy.loss - plain.loss) * (noisy.loss - plain.loss)
    for name, grad in (noisy.seen.grads | plain.seen.grads).items():  # an expert may be chosen in one alone
        other = noisy.seen.grads.get(name) if name in plain.seen.grads else None
        yield ("gradient", name), measure(grad, other).dd
    for name, buffer in plain.buffers.items():
        yield ("buffers", name), measure(buffer, noisy.buffers.get(name)).dd
    for name in plain.seen.outputs.keys() & noisy.seen.outputs.keys():
        yield (
            ("activation", name),
            distance(plain.seen.outputs[name].load(), noisy.seen.outputs[name].load()) ** 2,
        )
