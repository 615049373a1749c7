"""Runs a case that has failed again, with PyTorch's kernels watched as in `verify_step`."""

from typing import NamedTuple

from conformance import frameworks
from conformance.adapter import Adapter
from conformance.results.finding import Finding
from conformance.runner.workers.execute import Job, execute
from conformance.spec.record import Record

_MOST_ELEMENTS = 1 << 26  # of one operation; half a gigabyte in float64
_SMALL = 1 << 14  # a first call may be too easy, as an optimizer's on slots of zeros is


class Replay(NamedTuple):
    job: Job
    mended: frozenset[str]  # operations to replace with their float64 replay. With none, all are judged


class Replayed(NamedTuple):
    record: Record
    wrong: list[Finding]  # the `cause` of each is an operation, such as "aten.mm"


def replay(adapter: Adapter, device: str, job: Job, mended: frozenset[str]) -> Replayed:
    kernels = frameworks.torch.kernels
    replaying = kernels.Replaying([], _MOST_ELEMENTS, _SMALL)
    with frameworks.torch.float64.eagerly(), kernels.Mending(mended) if mended else replaying:
        return Replayed(execute(adapter, job, device), replaying.wrong)
