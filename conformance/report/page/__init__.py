"""One page that needs nothing else. Its script draws what the reader chooses: cases, a cell, a port."""

import base64
import hashlib
from importlib.resources import files

import msgspec
from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from conformance.errors import printable
from conformance.faults.written import SYMBOLS
from conformance.report import parity
from conformance.report.labels import when
from conformance.report.page import declared, histogram, layers, words
from conformance.report.page.addresses import Addresses, address, topic
from conformance.report.page.data import page_data
from conformance.report.view import REMARKS, Report, count_statuses
from conformance.results.finding import LIMIT, STAGES
from conformance.results.text import counted

_SCRIPTS = ("results.js", "filters.js", "matrix.js", "porting.js", "cell.js", "main.js")
_NAMES = {
    "address": address,
    "count_statuses": count_statuses,
    "counted": counted,
    "declared": declared,
    "headings": REMARKS,
    "histograms": histogram,
    "layers": layers,
    "limit": LIMIT,
    "parity": parity,
    "signs": words.SIGNS,
    "stages": [stage for stage in STAGES if stage != "setup"],  # which is exact
    "symbols": SYMBOLS,
    "topic": topic,
    "when": when,
}


def as_html(report: Report) -> str:
    addresses = Addresses(report)
    comparable = [parity.comparable(column.results) for column in report.columns]
    script = "\n".join(map(_template, _SCRIPTS))
    environment = Environment(
        loader=FunctionLoader(_template),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals |= _NAMES | {"report": report, "addresses": addresses}
    environment.filters |= {"prose": words.prose, "verbatim": words.verbatim, "score": words.score}
    return environment.get_template("report.html").render(
        compared=lambda pair, case: [comparable[run][case] for run in pair.runs],
        style=Markup(_template("report.css")),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without a "<", no name can end the element that holds the data.
        data=Markup(msgspec.json.encode(page_data(report, addresses)).decode().replace("<", "\\u003c")),
    )


def _template(name: str) -> str:
    return (files(__name__) / "templates" / name).read_text("utf-8")
