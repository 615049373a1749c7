"""JUnit XML: a suite for each run, and a test for each result."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from conformance.errors import printable
from conformance.report.checks import ReportedCheck
from conformance.report.view import Column, Report
from conformance.results.case import WRONG, CaseResult, causes
from conformance.results.finding import exit_status
from conformance.results.run import start_of

# As under pytest, where a known bug is an expected failure, which JUnit calls skipped.
_TAGS = {
    "pass": "",
    "convention": "system-out",
    "known": "skipped",
    "unsupported": "skipped",
    "inconclusive": "skipped",
    "fail": "failure",
    "error": "error",
}
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def as_junit(report: Report, *, strict: bool) -> str:
    root = Element("testsuites", name="conformance")
    root.extend([_suite(column, strict) for column in report.columns])
    root.extend([_of_check(check) for check in report.checks])
    _count(root)
    del root.attrib["skipped"]  # the schema has it for a suite only
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, "unicode") + "\n"


def _suite(column: Column, strict: bool) -> Element:
    run, suite = column.run, Element("testsuite", name=printable(column.title))
    if started := start_of(run):
        suite.set("timestamp", started.replace(tzinfo=None).isoformat(timespec="seconds"))
    properties = SubElement(suite, "properties")
    for name, value in [*run.versions.items(), ("hardware", run.hardware), ("references", run.references)]:
        _add(properties, "property", name=name, value=value)
    for label in column.labels:  # as tests, since few viewers show properties
        test = _add(suite, "testcase", classname=column.title, name=f"run: {label.kind}")
        _add(test, "error" if label.incomplete else "skipped", message=label.text)
    for result in column.results:
        name = f"{result.case}[{result.mode}{f', seed {result.seed}' if result.seed else ''}]"
        test = _add(suite, "testcase", classname=column.title, name=name)
        tag = _TAGS[result.status] or ("system-out" if result.kept_from else "")
        if result.status not in WRONG and exit_status([result.status], strict=strict) == 1:
            tag = "failure"
        if tag:
            details = {} if tag == "system-out" else {"message": _reason(result), "type": result.status}
            _add(test, tag, **details).text = result.summary()
    _count(suite)
    return suite


def _of_check(check: ReportedCheck) -> Element:
    result, suite = check.result, Element("testsuite", name=printable(check.title))
    test = _add(suite, "testcase", classname=check.title, name=result.check)
    if tag := _TAGS[result.status]:
        _add(test, tag, message="; ".join(result.diagnosis), type=result.status).text = result.summary()
    _count(suite)
    return suite


def _reason(result: CaseResult) -> str:
    if result.status in WRONG:
        return "; ".join(causes(result))
    return "; ".join([*result.known_bugs, *result.conventions]) or result.message


def _add(parent: Element, tag: str, **attributes: str) -> Element:
    return SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})


def _count(element: Element) -> None:
    for key, tag in _COUNTED.items():
        element.set(key, str(len(element.findall(f".//{tag}"))))
