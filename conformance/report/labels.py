"""What a run is called beside others, and what a reader must know before trusting it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from conformance.results.run import Run, RunResults, start_of, why_apart
from conformance.results.text import counted


class Label(Struct, frozen=True):
    """A reason not to take a run at face value."""

    kind: Literal[
        "not-run", "unavailable", "interrupted", "missing-shards", "nothing-shown",
        "overfull", "other-references", "old", "older-results",
    ]  # fmt: skip
    text: str

    @property
    def incomplete(self) -> bool:
        """Whether results are missing that were due, any of which might have been a failure."""
        return self.kind in ("not-run", "interrupted", "missing-shards", "nothing-shown")


def labels(run_results: RunResults, together: Sequence[RunResults], installed: str) -> Iterator[Label]:
    """`installed` is the digest of the installed references, or empty if that is unknown."""
    run, count = run_results.run, len(run_results.results)
    if run.not_run:
        yield Label("unavailable" if run.unavailable else "not-run", f"NOT RUN: {run.not_run}")
    if count < run.planned:
        yield Label("interrupted", f"INTERRUPTED after {count} of {run.planned}")
    if run.unfinished:
        yield Label("interrupted", f"INTERRUPTED after {counted(count, 'result')}")
    if count > run.planned > 0:
        yield Label("overfull", f"MIXED: {count} results of {run.planned} planned; did two runs write here?")
    if len(run.shards_present) < run.shards:
        yield Label("missing-shards", _missing_shards(run, together))
    if not run.not_run and count >= run.planned and (idle := _idle(run_results)):
        yield Label("nothing-shown", f"NOTHING SHOWN: no step was judged {idle}")
    if count and (run.references != installed if installed and not run.cases else _disagree(run, together)):
        instead = f"the installed {installed}" if installed and not run.cases else "those of every other run"
        yield Label("other-references", f"OTHER REFERENCES: {run.references or 'unknown'}, not {instead}")
    if started := start_of(run):
        newest = max(filter(None, (start_of(other.run) for other in together)))
        if days := (newest - started).days:
            yield Label("old", f"OLD: started {counted(days, 'day')} before the newest run")
    for older in run_results.older:
        if older.results:
            yield Label("older-results", _older(older, run))
        if (missing := older.run.planned - len(older.results)) > 0:
            undone = f"the run of {when(older.run)} left {missing} undone"
            if len(older.run.shards_present) < older.run.shards:
                yield Label("missing-shards", f"MISSING SHARDS: {undone}")
            else:
                yield Label("interrupted", f"INTERRUPTED: {undone}")


def _missing_shards(run: Run, together: Sequence[RunResults]) -> str:
    strays = (
        f"; shard {other.shards_present[0]} has {why_apart(run, other)}"
        for other in (each.run for each in together)
        if (other.backend, other.device, other.shards) == (run.backend, run.device, run.shards)
        and other.shards_present
        and not set(other.shards_present) & set(run.shards_present)
    )
    return f"MISSING SHARDS: only {', '.join(map(str, run.shards_present))} of {run.shards}{next(strays, '')}"


def _idle(run_results: RunResults) -> str:
    """Where no step was judged. A shard may be dealt none of a mode's cases, so only whole runs owe each."""
    judged = {result.mode for result in run_results.with_older if result.stages}
    if not judged:
        return "in this run"
    whole = (each.run for each in (run_results, *run_results.older) if each.run.shards == 1)
    asked = (mode for run in whole for mode in run.asked_for)
    idle = [mode for mode in dict.fromkeys(asked) if mode not in judged]
    return f"in the mode{'s' * (len(idle) > 1)} {', '.join(idle)}" if idle else ""


def _older(older: RunResults, latest: Run) -> str:
    kept = f"OLDER: {counted(len(older.results), 'result')} kept from the run of {when(older.run)}"
    return ", with ".join(filter(None, [kept, ", ".join(since(older.run, latest))]))


def since(older: Run, latest: Run) -> list[str]:
    """What an older run had that has changed since."""
    versions = [f"{name} {x}" for name, x in older.versions.items() if latest.versions.get(name, x) != x]
    return versions + ["other code or declarations"] * (bool(latest.code) and older.code != latest.code)


def _disagree(run: Run, together: Sequence[RunResults]) -> bool:
    """Whether another run of the same cases had other references."""
    peers = (each.run for each in together if each.results and each.run.cases == run.cases)
    return any(peer.references != run.references for peer in peers)


def references_differ(together: Sequence[RunResults]) -> bool:
    return any(_disagree(each.run, together) for each in together if each.results)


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

    def seed(one: Run) -> str:
        return f"seed {one.campaign.seed}" if one.campaign else ""

    facts: list[Callable[[Run], str]] = [seed] if run.campaign else []
    facts += [versions, lambda one: one.hardware, when]
    return next((fact(run) for fact in facts if [*map(fact, twins)].count(fact(run)) == 1), "")
