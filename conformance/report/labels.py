"""What a run is called beside others, and what a reader must know before trusting it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Literal

from msgspec import Struct

from conformance.report.result import Outcome, Run
from conformance.report.text import counted


class Label(Struct, frozen=True):
    """A reason not to take a run at face value."""

    kind: Literal[
        "not-run", "unavailable", "interrupted", "missing-shards", "overfull", "other-references", "old"
    ]
    text: str

    @property
    def incomplete(self) -> bool:
        """Whether results are missing that were due, any of which might have been a failure."""
        return self.kind in ("not-run", "interrupted", "missing-shards")


def labels(outcome: Outcome, together: Sequence[Outcome], installed: str) -> Iterator[Label]:
    """`installed` is the digest of the installed references, or empty if that is unknown."""
    run, count = outcome.run, len(outcome.results)
    if run.not_run:
        yield Label("unavailable" if run.unavailable else "not-run", f"NOT RUN: {run.not_run}")
    if count < run.planned:
        yield Label("interrupted", f"INTERRUPTED after {count} of {run.planned}")
    if count > run.planned > 0:
        yield Label("overfull", f"MIXED: {count} results of {run.planned} planned; did two runs write here?")
    if len(run.shards_present) < run.shards:
        present = ", ".join(map(str, run.shards_present))
        yield Label("missing-shards", f"MISSING SHARDS: only {present} of {run.shards}")
    if count and (run.references != installed if installed else references_differ(together)):
        instead = f"the installed {installed}" if installed else "those of every other run"
        yield Label("other-references", f"OTHER REFERENCES: {run.references or 'unknown'}, not {instead}")
    if started := start_of(run):
        newest = max(filter(None, (start_of(other.run) for other in together)))
        if days := (newest - started).days:
            yield Label("old", f"OLD: started {counted(days, 'day')} before the newest run")


def references_differ(outcomes: Sequence[Outcome]) -> bool:
    return len({outcome.run.references for outcome in outcomes if outcome.results}) > 1


def start_of(run: Run) -> datetime | None:
    try:
        time = datetime.fromisoformat(run.started.replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        return None


def when(run: Run) -> str:
    started = start_of(run)
    return f"{started:%Y-%m-%d %H:%M:%S} UTC" if started else run.started or "at an unknown time"


def titles(runs: Sequence[Run]) -> list[str]:
    """Backend and device. Runs that share those also get the first fact that tells them apart."""
    named = []
    for run in runs:
        twins = [other for other in runs if (other.backend, other.device) == (run.backend, run.device)]
        fact = _telling_fact(run, twins) if len(twins) > 1 else ""
        named.append(f"{run.backend} {run.device}" + (fact and f" ({fact})"))
    repeats = Counter(named)
    return [f"{name} #{place}" if repeats[name] > 1 else name for place, name in enumerate(named, start=1)]


def _telling_fact(run: Run, twins: Sequence[Run]) -> str:
    def versions(one: Run) -> str:
        differing = [name for name in one.versions if len({twin.versions.get(name) for twin in twins}) > 1]
        return ", ".join(f"{name} {one.versions[name]}" for name in differing[:2])

    facts: list[Callable[[Run], str]] = [versions, lambda one: one.hardware, when]
    return next((fact(run) for fact in facts if [*map(fact, twins)].count(fact(run)) == 1), "")
