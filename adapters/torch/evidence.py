"""Shows that a mode was engaged, from what torch's profiler saw run."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from torch import autograd, distributed, nn
from torch._C._profiler import RecordScope
from torch.autograd import profiler
from torch.distributed.tensor import DTensor

Phase = Literal["forward", "backward", "update"]
# Globs of the profiler's events, each of which the phase must show; or with "!" ahead of it, must not
Signs = Mapping[Phase, tuple[str, ...]]

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each profile adds two lines to a crash report


class Evidence(NamedTuple):
    holds: bool
    text: str


def combined(parts: Iterable[Evidence]) -> Evidence:
    """It holds if every part does. Otherwise it says only what is missing."""
    parts = list(parts)
    missing = [part for part in parts if not part.holds]
    return Evidence(not missing, "; ".join(part.text for part in missing or parts if part.text))


class _ProfileWithoutGloo(profiler.profile):
    """Leaves out the user scope, in which gloo records its work.

    gloo closes that record on a thread of its own, after it has let the step go on. If the profile has ended
    by then, it writes into freed memory. Only private functions can choose the scopes.
    """

    def _start_trace(self) -> None:
        scopes = {RecordScope.FUNCTION, RecordScope.BACKWARD_FUNCTION}
        profiler._run_on_profiler_start()  # type: ignore[no-untyped-call]
        autograd._enable_profiler(self.config(), self.kineto_activities, scopes)  # type: ignore[attr-defined, call-arg, no-untyped-call]


class Event(NamedTuple):
    name: str
    on_device: bool  # a kernel, and not the operator that launched it


class Watch:
    """Looks for the signs of a mode during one step. A phase that never ran owes none."""

    def __init__(self, signs: Signs, also: Collection[Phase] = (), *, on_cuda: bool = False) -> None:
        """`also` has the phases whose events are wanted, on CUDA down to the device's kernels."""
        self._signs, self._also, self._on_cuda = signs, also, on_cuda
        self.events: dict[Phase, set[Event]] = {}

    @contextmanager
    def __call__(self, phase: Phase) -> Iterator[None]:
        if phase not in self._signs and phase not in self._also:
            yield
            return
        kind = _ProfileWithoutGloo if distributed.is_initialized() else profiler.profile
        traces_kernels = self._on_cuda and phase in self._also
        with kind(use_device="cuda" if traces_kernels else None, use_kineto=True) as profile:
            yield
        self.events.setdefault(phase, set()).update(
            Event(e.name(), e.device_type().name != "CPU") for e in profile.kineto_results.events()
        )

    def forget(self, phase: Phase) -> None:
        self.events.pop(phase, None)

    def evidence(self) -> Iterator[Evidence]:
        for phase, events in self.events.items():
            for sign in self._signs.get(phase, ()):
                glob = sign.removeprefix("!")
                seen = ", ".join(sorted({name for name, _ in events if fnmatchcase(name, glob)}))
                yield Evidence(bool(seen) == (glob == sign), f"{phase} ran {seen or f'no {glob}'}")


def sharded(network: nn.Module, axis: str) -> Evidence:
    """Whether parameters really are split along this axis of their mesh."""

    def is_split(param: nn.Parameter) -> bool:
        if not isinstance(param, DTensor):
            return False
        placements = dict(zip(param.device_mesh.mesh_dim_names or (), param.placements, strict=True))
        return axis in placements and not placements[axis].is_replicate()

    params = list(network.parameters())
    count = sum(map(is_split, params))
    return Evidence(count > 0, f"{count} of {len(params)} parameters are sharded along the {axis} axis")
