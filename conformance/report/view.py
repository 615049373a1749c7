"""What every format shows, worked out once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from conformance.report.causes import Cause, by_cause
from conformance.report.checks import ReportedCheck
from conformance.report.labels import Label, labels, references_differ, since, titles, when
from conformance.report.missing_features import next_steps
from conformance.report.parity import Pair, pairs
from conformance.results.case import RIGHT, WRONG, CaseResult, Task
from conformance.results.finding import LIMIT, Status, exit_status
from conformance.results.run import Run, RunResults
from conformance.results.text import counted, some

STATUSES: tuple[Status, ...] = get_args(Status)

# What is said about a result besides its status and its cause, by the heading that it is listed under.
REMARKS: dict[str, Callable[[CaseResult], Iterable[str]]] = {
    "Adapter problems": lambda result: result.contract,
    "Conventions": lambda result: result.conventions,
    "Known bugs": lambda result: result.known_bugs,
    "Stale declarations": lambda result: result.stale,
    # The features that an adapter says are missing have a list of their own.
    "Unsupported": lambda result: (
        [result.message] * (result.status == "unsupported" and not result.missing_features)
    ),
    "Inconclusive": lambda result: [result.message.partition("\n")[0]] * (result.status == "inconclusive"),
}


def count_statuses(results: Iterable[CaseResult]) -> dict[Status, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in STATUSES if counts[status]}


def tally(results: Iterable[CaseResult]) -> str:
    counts = count_statuses(results)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) or "no results"


@dataclass(frozen=True)
class Column:
    """One run, as it is shown beside others."""

    title: str
    run: Run
    results: list[CaseResult]
    interrupted: bool
    labels: list[Label]
    outdated: set[str]  # the `kept_from` of results that other versions or code gave
    undone: list[Task]

    @property
    def has_twin(self) -> bool:
        """Whether another run has this backend and device too."""
        return self.title != f"{self.run.backend} {self.run.device}"

    @property
    def incomplete(self) -> bool:
        return any(label.incomplete for label in self.labels)

    @property
    def versions(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.run.versions.items())

    @property
    def about(self) -> str:
        return ", ".join(filter(None, [self.versions, self.run.hardware, f"started {when(self.run)}"]))

    @cached_property
    def worst_passing(self) -> str:
        right = (result for result in self.results if result.status in RIGHT)
        scores = [worst.score for result in right for worst in result.stages.values() if worst.score]
        return f"{max(scores):.1f} of {LIMIT:g}" if scores else ""

    @cached_property
    def features_to_add(self) -> list[tuple[str, int]]:
        """Features to add, in turn, and how many more cases each would run."""
        return [(", ".join(added), count) for added, count in next_steps(self.results)]

    @cached_property
    def remarks(self) -> dict[str, list[tuple[str, int]]]:
        """By heading, each with the number of results that it is about; the commonest first."""
        return {
            heading: Counter(
                text for result in self.results for text in dict.fromkeys(said(result))
            ).most_common()
            for heading, said in REMARKS.items()
        }


@dataclass(frozen=True)
class Extent:
    """Where a cause shows."""

    modes: dict[str, Counter[str]]  # by the title of the run
    stages: list[str]
    families: Counter[str]

    def __str__(self) -> str:
        stages = ", ".join(f"stage {stage}" for stage in self.stages)
        families = some(name for name, _ in self.families.most_common())
        return "; ".join(filter(None, [some(self.modes), stages, f"in {families}"]))


class Report:
    """Runs side by side. `installed` is the digest of the installed references, if that is known."""

    def __init__(
        self, together: Sequence[RunResults], installed: str = "", checks: Sequence[ReportedCheck] = ()
    ) -> None:
        self._together, self.checks = together, checks
        self.columns: list[Column] = []
        for title, each in zip(titles([each.run for each in together]), together, strict=True):
            outdated = {r.kept_from for old in each.older if since(old.run, each.run) for r in old.results}
            said = list(labels(each, together, installed))
            self.columns.append(
                Column(title, each.run, each.with_older, each.interrupted, said, outdated, each.undone)
            )
        self.ran = [column for column in self.columns if column.results]
        self.results = [result for column in self.columns for result in column.results]
        self._placed = [(column, result) for column in self.columns for result in column.results]
        self.wrong = [(column, result) for column, result in self._placed if result.status in WRONG]
        self._statuses = [each.status for each in (*self.results, *(check.result for check in checks))]

    def exit_status(self, *, strict: bool = False) -> int:
        status = exit_status(self._statuses, strict=strict)
        return 3 if status == 0 and any(column.incomplete for column in self.columns) else status

    @property
    def verdict(self) -> str:
        """Never says that all is well when part of the evidence is missing or doubtful."""
        counts = Counter(self._statuses)
        right = counts["pass"] + counts["convention"] + counts["known"]
        if wrong := counts["fail"] + counts["error"]:
            said = f"{wrong} of {counted(counts.total(), 'result')} {'is' if wrong == 1 else 'are'} wrong"
        elif right:
            said = f"No failures in {counted(right, 'judged result')}"
            said += f", apart from {counts['known']} with a known bug" if counts["known"] else ""
        else:
            said = "Nothing was shown to be right"
        doubtful = sum(bool(column.labels) for column in self.columns)
        said += f"; warnings on {counted(doubtful, 'run')}" if doubtful else ""
        return said + (f"; {counts['inconclusive']} inconclusive" if counts["inconclusive"] else "")

    @property
    def warnings(self) -> list[str]:
        return ["These runs were judged against different references."] * references_differ(self._together)

    @property
    def witnesses(self) -> str:
        """Empty if every reference has both of its witnesses."""
        judged = {result.case: result for result in self.results if result.stages and not result.seed}
        counts = Counter(min(len(result.witnesses), 2) for result in judged.values())
        said = (
            f"References: {counts[2]} witnessed by two frameworks, {counts[1]} by one, {counts[0]} by none."
        )
        return said if counts[0] or counts[1] else ""

    @cached_property
    def pairs(self) -> list[Pair]:
        return list(pairs(self._together))

    def pair_title(self, pair: Pair) -> str:
        title = " / ".join(self.columns[place].title for place in pair.runs)
        return title if pair.same_references else f"{title} (different references)"

    @cached_property
    def causes(self) -> list[Cause]:
        return by_cause(self._together)

    def extent(self, cause: Cause) -> Extent:
        placed = [self._placed[place] for place in cause.results]
        modes: dict[str, Counter[str]] = defaultdict(Counter)
        for column, result in placed:
            modes[column.title][result.mode] += 1
        stages = {result.stage: None for _, result in placed if result.stage}
        return Extent(modes, list(stages), Counter(result.family for _, result in placed))

    def remarks(self, heading: str) -> Iterator[tuple[Column, str, int]]:
        return ((column, *remark) for column in self.columns for remark in column.remarks[heading])

    def families(self) -> dict[str, list[list[CaseResult]]]:
        """Families of cases down, the runs that ran across; modes down too, where a run has several."""
        cells: dict[str, list[list[CaseResult]]] = defaultdict(lambda: [[] for _ in self.ran])
        for place, column in enumerate(self.ran):
            for result in column.results:
                cells[result.family][place].append(result)
        for place, column in enumerate(self.ran):
            if len({result.mode for result in column.results}) > 1:
                for result in column.results:
                    cells[f"mode {result.mode}"][place].append(result)
        return cells
