"""One page that needs nothing else. The matrix and its cells are drawn by the page's script."""

import base64
import hashlib
from collections import Counter, defaultdict
from importlib.resources import files
from itertools import count
from typing import Any

import msgspec
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from conformance.errors import printable, printable_lines
from conformance.report import parity, plot
from conformance.report.labels import when
from conformance.report.view import REMARKS, STATUSES, Report, count_statuses
from conformance.results.case import CaseResult, causes
from conformance.results.finding import LIMIT, STAGES, Finding

# Each status has a sign as well as a colour.
_SIGNS = dict(zip(STATUSES, "✓≈K–?✕!", strict=True))


def as_html(report: Report) -> str:
    places = {id(result): place for place, result in enumerate(report.results)}
    comparable = [parity.comparable(column.results) for column in report.columns]
    script = _template("report.js")
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.from_string(_template("report.html")).render(
        report=report,
        headings=REMARKS,
        signs=_SIGNS,
        limit=LIMIT,
        stages=[stage for stage in STAGES if stage != "setup"],  # which is exact
        parity=parity,
        plot=plot,
        when=when,
        count_statuses=count_statuses,
        place_of=lambda result: places[id(result)],
        compared=lambda pair, case: [comparable[run][case] for run in pair.runs],
        style=Markup(_template("report.css")),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no name can end the element that holds the data.
        data=Markup(msgspec.json.encode(_data(report)).decode().replace("<", "\\u003c")),
    )


def _template(name: str) -> str:
    return (files("conformance.report") / "templates" / name).read_text("utf-8")


def _numbering() -> dict[Any, int]:
    """Numbers things in the order in which they are first asked for."""
    return defaultdict(count().__next__)


def _data(report: Report) -> dict[str, Any]:
    """For report.js, which unpacks it. Texts repeat, so each is stored once and named by its place."""
    texts, rows, columns = _numbering(), _numbering(), _numbering()

    def finding(found: Finding) -> list[object]:
        worded = texts[found.stage], texts[found.tensor], texts[found.message]
        return [*worded, int(found.ok), found.score, found.step, found.rank]

    results = []
    for run, column in enumerate(report.columns):
        seen: Counter[tuple[str, int, str]] = Counter()
        for result in column.results:
            seen[cell := (result.case, result.seed, result.mode)] += 1  # a repeat gets a row of its own
            results.append(
                [
                    rows[texts[result.case], result.seed, seen[cell]],
                    columns[run, texts[result.mode]],
                    STATUSES.index(result.status),
                    texts[result.rerun],
                    [[texts[term], texts[text]] for term, text in _facts(result)],
                    [finding(worst) for worst in result.stages.values()],
                    [finding(failure) for failure in result.failures],
                ]
            )
    runs = [
        [texts[column.title], texts[column.about], [texts[label.text] for label in column.labels]]
        for column in report.columns
    ]
    return {
        "limit": LIMIT,
        "statuses": list(_SIGNS.items()),
        "runs": runs,
        "rows": list(rows),
        "columns": list(columns),
        "results": results,
        "texts": list(map(printable_lines, texts)),
    }


def _facts(result: CaseResult) -> list[tuple[str, str]]:
    facts = {
        "Cause": causes(result) if result.status == "fail" else (),
        "Kept from the run of": [result.kept_from],
        "Message": [result.message],
        "Adapter problem": result.contract,
        "Convention": result.conventions,
        "Known bug": result.known_bugs,
        "Stale declaration": result.stale,
        "Evidence of the mode": [result.evidence],
        "Reference witnessed by": [", ".join(result.witnesses) or "no framework"]
        * ("reference" in result.stages),
        "Not held to the reference": [", ".join(result.left_out)],
    }
    return [(term, text) for term, said in facts.items() for text in said if text]
