"""The results, packed for results.js. Texts repeat, so each is stored once and named by its place."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

from msgspec.structs import asdict

from conformance.errors import printable_lines
from conformance.report.page import declared
from conformance.report.page.addresses import Addresses, row_name, topic
from conformance.report.page.words import SIGNS, score
from conformance.report.view import REMARKS, STATUSES, Column, Report
from conformance.results.case import WRONG, CaseResult, causes, parts_of, worded
from conformance.results.finding import LIMIT, Finding
from conformance.results.text import clipped

_DECLARED = ("Conventions", "Known bugs")  # their topics go by name, as their wording may change
_LONGEST_NOTE = 200


def page_data(report: Report, addresses: Addresses) -> dict[str, Any]:
    texts, rows, columns, topics = _numbering(), _numbering(), _numbering(), _numbering()
    causes_of = _topics_of_causes(report, addresses)
    presumed = {place: cause.text for cause in report.causes for place in cause.presumed}
    titles: dict[str, int] = {}

    def finding(found: Finding) -> list[object]:
        worded = texts[found.stage], texts[found.tensor], texts[found.message], texts[score(found)]
        return [*worded, int(found.ok), found.step, found.rank]

    results = []
    runs = (run for run, column in enumerate(report.columns) for _ in column.results)
    for place, (run, result) in enumerate(zip(runs, report.results, strict=True)):
        about = dict([*causes_of.get(place, ()), *_topics(result)])
        titles |= {name: texts[title] for name, title in about.items()}
        failures = sorted(
            result.failures, key=lambda each: (each.step or 0, each.stage != result.stage, -(each.score or 0))
        )
        results.append(
            [
                rows[texts[addresses.row(result)]],
                columns[run, texts[result.mode]],
                STATUSES.index(result.status),
                texts[result.rerun],
                [topics[name] for name in about],
                texts["; ".join(clipped(note, _LONGEST_NOTE) for note in _notes(result))],
                texts[result.message],
                [[texts[term], texts[text]] for term, text in _facts(result, presumed.get(place, ""))],
                [finding(worst) for worst in result.stages.values()],
                [finding(failure) for failure in failures],
            ]
        )
    for run, column in enumerate(report.columns):
        for case, mode, seed in column.undone if column.results else ():
            _ = rows[texts[row_name(case, seed)]], columns[run, texts[mode]]  # which adds them
    return {
        "limit": LIMIT,
        "signs": SIGNS,
        "runs": [_run(column, texts) for column in report.columns],
        "rows": list(rows),
        "columns": list(columns),
        "topics": [[name, titles[name]] for name in topics],
        "results": results,
        "texts": list(map(printable_lines, texts)),
    }


def _numbering() -> dict[Any, int]:
    """Numbers things in the order in which they are first asked for."""
    return defaultdict(count().__next__)


def _run(column: Column, texts: dict[str, int]) -> dict[str, object]:
    differences = (
        asdict(each) | {"topic": each.fault and topic("Conventions", each.fault)}
        for each in declared.differences(column)
    )
    return {
        "title": texts[column.title],
        "backend": texts[column.run.backend],
        "about": texts[column.about],
        "labels": [texts[label.text] for label in column.labels],
        "hasGuide": bool(column.run.guide),
        "differences": [{key: texts[value] for key, value in each.items()} for each in differences],
    }


def _topics_of_causes(report: Report, addresses: Addresses) -> dict[int, list[tuple[str, str]]]:
    """By the place of the result."""
    found = defaultdict(list)
    for name, cause in zip(addresses.causes, report.causes, strict=True):
        for place in cause.results:
            found[place].append((name, cause.text))
        for place in cause.presumed:
            found[place].append((topic("presumed", name), f"presumed: {cause.text}"))
    return found


def _topics(result: CaseResult) -> Iterator[tuple[str, str]]:
    for heading, said in REMARKS.items():
        for text in said(result):
            name, title, _ = parts_of(text) if heading in _DECLARED else (text, text, "")
            yield topic(heading, name), title


def _notes(result: CaseResult) -> list[str]:
    """What the matrix says beside a result, and so what a search finds."""
    notes = [*causes(result), *result.contract] if result.status in WRONG else []
    notes += [
        f"{x.non_finite or 'first'} in {x.tensor}" for x in result.failures[:1] if result.status == "fail"
    ]
    notes += [result.message.strip().partition("\n")[0]] * (result.status in ("unsupported", "inconclusive"))
    notes += [worded(*parts_of(each)[:2]) for each in (*result.known_bugs, *result.conventions)]
    notes += [f"stale: {name}" for name in result.stale]
    return list(filter(None, notes))


def _facts(result: CaseResult, presumed: str) -> list[tuple[str, str]]:
    facts = {
        "Cause": causes(result) if result.status == "fail" else (),
        "Presumed cause": [presumed],
        "Adapter problem": result.contract,
        "Kept from the run of": [result.kept_from],
        "Stale declaration": result.stale,
        "Evidence of the mode": [result.evidence],
        "Reference witnessed by": [", ".join(result.witnesses) or "no framework"]
        * ("reference" in result.stages),
        "Not held to the reference": [", ".join(result.left_out)],
    }
    return [(term, text) for term, said in facts.items() for text in said if text]
