"""Which cases run in which modes."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from conformance.adapter import Adapter
from conformance.cases import is_small
from conformance.errors import InputError
from conformance.runner.backends import mode_named
from conformance.runner.execute import Job
from conformance.runner.launch import Launch
from conformance.spec import Case
from conformance.spec.declarations import matches
from conformance.spec.inputs import generate

Plan = list[tuple[Case, str]]


class Shard(NamedTuple):
    number: int = 1  # counted from 1
    of: int = 1

    def part(self, planned: Plan) -> Plan:
        """Dealt out in turn, so that slow neighbours part and a report can restore the order."""
        if len(planned) < self.of:
            raise InputError(f"{len(planned)} selected cases are too few for {self.of} shards")
        return planned[self.number - 1 :: self.of]


WHOLE = Shard()


def plan(
    adapter: Adapter,
    device: str,
    cases: Sequence[Case],
    modes: Sequence[str] = (),
    *,
    every_mode: bool = False,
    seeds: int = 0,
    launch: Launch | None = None,
) -> Plan:
    """A mode asked for by name runs every case, and one that `every_mode` adds its sample."""
    allowed = [mode for mode in adapter.modes if matches(device.partition(":")[0], mode.devices)]
    default = [] if launch and every_mode else [adapter.modes[0]]
    named = [mode_named(adapter, name) for name in modes] or default
    for mode in named:
        if mode not in allowed:
            raise InputError(f"the mode {mode.name} needs {' or '.join(mode.devices)}, not {device}")
        if launch:
            launch.require(adapter, mode)
    if launch:
        allowed = list(filter(launch.fits, allowed))
    samples = {mode.name: mode.sample for mode in allowed if every_mode} | {
        mode.name: ("*",) for mode in named
    }
    if seeds:
        cases = [replace(case, seed=seed) for case in filter(is_small, cases) for seed in range(1, seeds + 1)]
        if not cases:
            raise InputError("--seeds runs small cases only, and none is selected")
    planned = [(case, mode) for mode, globs in samples.items() for case in cases if matches(case.name, globs)]
    if not planned:
        raise InputError(
            "no mode that fits this launch has a selected case in its sample; name one with --mode"
        )
    return planned


def plan_digest(planned: Plan) -> str:
    names = [(case.name, case.seed, mode) for case, mode in planned]
    return hashlib.sha256(msgspec.json.encode(names)).hexdigest()[:16]


def jobs(planned: Plan) -> Iterator[Job]:
    return (Job(case, generate(case), mode) for case, mode in planned)
