"""Recorded updates against their replay, under any settings that one may suspect."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conformance.faults.fault import Fault
from conformance.judge import judge
from conformance.judge.elements import ByElement
from conformance.results.finding import Place
from conformance.steps.comparing.plan import StepPlan
from conformance.steps.comparing.replay import Key, Track, expect


@dataclass(frozen=True)
class UpdateCheck:
    tracks: Sequence[Track]
    steps: Sequence[StepPlan]
    faults: tuple[Fault, ...] = ()

    def only(self, names: Collection[str]) -> "UpdateCheck":
        wanted = set(names)
        return replace(self, tracks=[track for track in self.tracks if track.name in wanted])

    def under(self, fault: Fault) -> "UpdateCheck":
        return replace(self, faults=(*self.faults, fault))

    def judged(self, known: dict[Key, ByElement] | None = None) -> dict[Key, ByElement]:
        """`known` lends its σ, which saves running the ensemble."""
        tracks = {track.name: track for track in self.tracks}
        found = {}
        for key, (value, sigma) in expect(
            self.tracks, self.steps, self.faults, bounded=known is None
        ).items():
            name, number, slot = key
            track = tracks[name]
            observed = track.reported[number - 1][slot] if slot else track.weights[number]
            if known is None or key in known:
                label = f"{name}/{slot}" if slot else name
                spread = sigma if known is None else known[key].spread
                found[key] = judge(observed, np.asarray(value), spread, Place("update", label, number))
        return found


def failing(comparisons: dict[Key, ByElement]) -> list[str]:
    """The parameters, worst first."""
    wrong = sorted(
        (key for key, each in comparisons.items() if not each.ok), key=lambda key: -comparisons[key].score
    )
    return list(dict.fromkeys(name for name, _, _ in wrong))


def misfit(comparisons: dict[Key, ByElement]) -> float:
    return sum(each.score for each in comparisons.values())
