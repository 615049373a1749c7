"""A run's conventions and known bugs: those that it stored, and any other that its results name."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from conformance.faults.written import SUBJECT_OF
from conformance.report.view import Column
from conformance.results.case import parts_of
from conformance.results.guide import Bug, Difference


def bugs(column: Column) -> list[tuple[Bug, int]]:
    """Each with the number of results that show it; the commonest first."""
    counts = Counter(
        name for result in column.results for name in {parts_of(x)[0] for x in result.known_bugs}
    )
    found: dict[str, Bug] = {}
    for bug in column.run.guide.bugs if column.run.guide else ():
        name = parts_of(bug.name)[0]
        other = found.get(name, bug)  # one bug may have several entries
        modes = ", ".join(dict.fromkeys([other.modes, bug.modes])) if other.modes and bug.modes else ""
        found[name] = replace(other, name=name, modes=modes)
    for worded, _ in column.remarks["Known bugs"]:
        name, summary, remedy = parts_of(worded)
        found.setdefault(name, Bug(name=name, summary=summary, remedy=remedy))
    return sorted(((bug, counts[name]) for name, bug in found.items()), key=lambda each: -each[1])


def differences(column: Column) -> Iterator[Difference]:
    yield from (stored := column.run.guide.differences if column.run.guide else ())
    known = {each.fault for each in stored}
    for fault, summary, remedy in (parts_of(worded) for worded, _ in column.remarks["Conventions"]):
        if fault not in known:
            known.add(fault)
            title, standard, instead = SUBJECT_OF.get(fault, (fault, "", {fault: ""}))
            yield Difference(
                subject=title,
                fault=fault,
                summary=summary,
                standard=standard,
                formula=instead[fault],
                remedy=remedy,
            )
