"""The first step of a recording, run in other ways: what a framework hands to `run.float64`."""

from collections.abc import Callable
from typing import NamedTuple

from conformance.frameworks.watcher import WatchedStep
from conformance.tensors.tensor import Tensors

NEAR = 64  # roundings, of a tensor's typical size, by which an element may have been moved


class Rerun(NamedTuple):
    """One forward and backward pass."""

    loss: float  # what was back-propagated
    seen: WatchedStep
    buffers: Tensors  # after it


class Reruns(NamedTuple):
    exact: Rerun  # in float64
    plain: Rerun  # in its own dtypes
    noisy: Callable[[int], Rerun | None]  # by a seed; nothing if the noise has broken the step
    unit: float  # the roundoff of its narrowest format
    has_narrow_constants: bool = False  # even in float64
