"""The JSON report. Run as a module, this prints its schema, which is published as docs/report.schema.json."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from conformance.report.causes import Cause
from conformance.report.checks import ReportedCheck
from conformance.report.labels import Label
from conformance.report.parity import Pair
from conformance.report.view import Report
from conformance.results.case import CaseResult
from conformance.results.run import Run


class ReportedRun(Run, frozen=True, kw_only=True):
    """One backend on one device. Its title is unique in the report."""

    title: str
    interrupted: bool
    labels: list[Label]


class ReportedResult(CaseResult, frozen=True, kw_only=True):
    """One case on one backend, device and mode. `run` is a place in the list of runs, counted from 0."""

    run: int


class Document(Struct, frozen=True, kw_only=True):
    """What `conformance report --format json` writes. Format 1 may gain fields, and loses none."""

    format: Literal[1] = 1
    runs: list[ReportedRun]
    parity: list[Pair]
    causes: list[Cause]
    checks: list[ReportedCheck]
    results: list[ReportedResult]


def as_json(report: Report) -> str:
    """A line for each run, pair and result: an indented report would be mostly sketches, a number a line."""
    document = Document(
        runs=[
            ReportedRun(**asdict(c.run), title=c.title, interrupted=c.interrupted, labels=c.labels)
            for c in report.columns
        ],
        parity=report.pairs,
        causes=report.causes,
        checks=list(report.checks),
        results=[
            ReportedResult(**asdict(result), run=place)
            for place, column in enumerate(report.columns)
            for result in column.results
        ],
    )
    fields = (f'"{key}": {_lines(value)}' for key, value in asdict(document).items())
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _lines(value: object) -> str:
    if isinstance(value, list) and value:
        return "[\n  " + ",\n  ".join(msgspec.json.encode(item).decode() for item in value) + "\n]"
    return msgspec.json.encode(value).decode()


def schema() -> dict[str, Any]:
    made = msgspec.json.schema(Document)
    for name, definition in made["$defs"].items():
        if name != "Finding":  # the others are written whole, so a reader need know no defaults
            definition["required"] = list(definition["properties"])
            for field in definition["properties"].values():
                field.pop("default", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **made}


if __name__ == "__main__":
    print(msgspec.json.format(msgspec.json.encode(schema())).decode())
