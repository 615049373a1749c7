"""What happened to the gradients between the backward passes and the optimizer."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conformance.frameworks.history import Update
from conformance.judge import judge
from conformance.judge.norms import Length
from conformance.results.finding import Place
from conformance.spec import ClipNorm, ClipValue
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.tensors.tensor import Array, LazyTensor
from conformance.tensors.values import norm


class Handover(NamedTuple):
    """The lengths are without the loss scale."""

    step: int
    params: frozenset[str]
    clip: ClipNorm | ClipValue | None  # as stated, or else as seen
    is_stated: bool
    scale: float
    loss: float
    length: float  # of the gradients that the backward passes left
    joint_lengths: tuple[float, ...]  # with other optimizers' gradients, which may be clipped together
    frozen_length: float
    handed_length: float
    is_binding: bool
    uneven: list[str]  # those that are not their gradient times the common factor, or not clamped as stated
    is_clipped_in_parts: bool
    terms: int
    unit: float


def handover_of(update: Update, stated: ClipNorm | ClipValue | None) -> Handover:
    handed = {name: grad for name, grad in update.handed.items() if name in update.raw}
    lengths = {name: norm(grad) / update.scale for name, grad in update.raw.items()}
    length, handed_length = (
        math.hypot(*map(lengths.__getitem__, handed)),
        math.hypot(*map(norm, handed.values())),
    )
    whole = [each for each in update.clips if each.params >= handed.keys()]
    clip = stated or (whole[0].clip if len(whole) == len(update.clips) == 1 else None)
    joint = [
        math.hypot(*(lengths.get(x, 0) for x in names)) for names in (lengths, *(x.params for x in whole))
    ]
    unit = max((UNIT_ROUNDOFF.get(grad.dtype.name, 0.0) for grad in handed.values()), default=0.0)
    limit = clip.limit if isinstance(clip, ClipValue) else math.inf
    factor = 1.0 if isinstance(clip, ClipValue) or not length else handed_length / length

    def is_even(name: str) -> bool:
        def read(start: int, stop: int) -> Array:
            values = update.raw[name].read(start, stop).astype(np.float64) * (factor / update.scale)
            return values if limit == math.inf else values.clip(-limit, limit)

        grad = handed[name]
        underflow = math.sqrt(grad.size) * 2.0 ** (-24 if grad.dtype == np.float16 else -126)
        due = replace(grad, dtype=np.dtype(np.float64), read=read)
        return judge(grad, due, Length(unit * lengths[name] * factor + underflow), Place("update", name)).ok

    return Handover(
        step=update.step,
        params=frozenset(update.handed),
        clip=clip,
        is_stated=stated is not None,
        scale=update.scale,
        loss=update.loss,
        length=length,
        joint_lengths=tuple(joint),
        frozen_length=update.frozen_length,
        handed_length=handed_length,
        is_binding=_binds(clip, length, [update.raw[name] for name in handed], update.scale),
        uneven=[name for name in handed if math.isfinite(length) and not is_even(name)],
        is_clipped_in_parts=len(whole) < len(update.clips),
        terms=max((grad.size for grad in handed.values()), default=0),
        unit=unit,
    )


def _binds(clip: ClipNorm | ClipValue | None, length: float, grads: list[LazyTensor], scale: float) -> bool:
    if isinstance(clip, ClipValue):
        return any(float(np.abs(chunk).max()) > clip.limit * scale for x in grads for chunk in x.chunks())
    return clip is not None and length > clip.limit
