"""Which cases run in which modes."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import force_setattr

from conformance.adapter import Adapter, Mode
from conformance.cases import catalogue, is_small
from conformance.errors import InputError
from conformance.results.case import Task
from conformance.runner.backends import mode_named
from conformance.runner.workers.execute import Job
from conformance.runner.workers.torchrun import Launch
from conformance.spec import Case
from conformance.spec.declarations import matches
from conformance.spec.inputs import generate
from conformance.spec.needs import unmet

Plan = list[tuple[Case, str]]

MOST_RESULTS = 250_000
_STAND_INS = 8  # the most cases that a mode takes in place of its sample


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
    seeds: range | None = None,
    launch: Launch | None = None,
) -> Plan:
    """A mode asked for by name runs every case, and one that `every_mode` adds its sample."""
    allowed = _allowed(adapter, device)
    default = [] if launch and every_mode else [adapter.modes[0].name]
    named = _named(adapter, device, modes or default)
    if launch:
        for mode in named:
            launch.require(adapter, mode)
        allowed = list(filter(launch.fits, allowed))
    if seeds and not (cases := list(filter(is_small, cases))):
        raise InputError("--seeds runs small cases only, and none is selected")
    taken = {mode.name: sample(adapter, mode, cases) for mode in allowed if every_mode}
    taken |= {mode.name: list(cases) for mode in named}
    planned = [(case, mode) for mode, each in taken.items() for case in each]
    if not planned:
        raise InputError("no mode fits this launch; name one with --mode")
    if (count := len(planned) * len(seeds or [0])) > MOST_RESULTS:
        raise InputError(
            f"this run has {count:,} results, and the limit is {MOST_RESULTS:,}; take fewer seeds or cases"
        )
    return [(_on_seed(case, seed), mode) for case, mode in planned for seed in seeds] if seeds else planned


def fuzzed_modes(adapter: Adapter, device: str, modes: Sequence[str], launch: Launch | None) -> list[str]:
    """Unless they are named, those that the default mode's worker can run and that `--all` would take."""
    if launch:
        raise InputError("fuzz starts its own processes, so it does not run under torchrun")
    if modes:
        return list(dict.fromkeys(mode.name for mode in _named(adapter, device, modes)))
    (first,) = _named(adapter, device, [adapter.modes[0].name])
    alike = (
        x
        for x in _allowed(adapter, device)
        if (x.processes, x.environment) == (first.processes, first.environment)
    )
    return [mode.name for mode in alike if mode.sample or mode is first]


def _allowed(adapter: Adapter, device: str) -> list[Mode]:
    return [mode for mode in adapter.modes if matches(device.partition(":")[0], mode.devices)]


def _named(adapter: Adapter, device: str, names: Sequence[str]) -> list[Mode]:
    named = [mode_named(adapter, name) for name in names]
    for mode in named:
        if mode not in _allowed(adapter, device):
            needs = " or ".join(glob for glob in mode.devices if glob[0] != "!") or "another device"
            raise InputError(f"the mode {mode.name} needs {needs}, not {device}")
    return named


def sample(adapter: Adapter, mode: Mode, cases: Sequence[Case]) -> list[Case]:
    """Those in the mode's sample; if there are none, a few from all over the selection."""
    own = [case for case in cases if matches(case.name, mode.sample)]
    if own or not mode.sample:
        return own
    translated = [case for case in cases if not unmet(case, adapter.supports)] or cases
    count = min(len(translated), _STAND_INS)
    return [translated[place * len(translated) // count] for place in range(count)]


def asked_for(planned: Plan, named: Sequence[str], cases: Sequence[Case]) -> tuple[str, ...]:
    """The modes that have to show something. In a part of the catalogue, others may have nothing to do."""
    whole = {case.name for case in cases} >= catalogue().keys()
    return tuple(dict.fromkeys([*named, *(mode for _, mode in planned if whole)]))


def tasks(planned: Plan) -> list[Task]:
    return [(case.name, mode, case.seed) for case, mode in planned]


def plan_digest(planned: Plan) -> str:
    names = [(case.name, case.seed, mode) for case, mode in planned]
    return hashlib.sha256(msgspec.json.encode(names)).hexdigest()[:16]


def jobs(planned: Plan) -> Iterator[Job]:
    return (Job(case, generate(case), mode) for case, mode in planned)


def _on_seed(case: Case, seed: int) -> Case:
    """`replace` would check the whole case again, which takes minutes over a long run's plan."""
    seeded = copy.copy(case)
    force_setattr(seeded, "seed", seed)
    return seeded
