"""What follows the # in the page's links. It names things, so that it still holds in a later report."""

import hashlib
from collections import Counter
from functools import lru_cache
from urllib.parse import urlencode

from conformance.errors import printable_lines
from conformance.report.view import Report
from conformance.results.case import CaseResult, Task


def address(**state: str) -> str:
    return "#" + urlencode({key: printable_lines(value) for key, value in state.items() if value}, safe="/")


@lru_cache(maxsize=4096)
def topic(heading: str, text: str) -> str:
    """A short name for a cause or a remark, by which the cases can be filtered."""
    return hashlib.sha256(ascii((heading, text)).encode()).hexdigest()[:10]


def row_name(case: str, seed: int) -> str:
    return f"{case}, seed {seed}" if seed else case


class Addresses:
    """Where each result of a report stands in the matrix."""

    def __init__(self, report: Report) -> None:
        self._places: dict[int, tuple[str, str]] = {}
        for column in report.columns:
            seen: Counter[Task] = Counter()
            for result in column.results:
                seen[result.task] += 1  # a repeat gets a row of its own
                again = f" #{seen[result.task]}" if seen[result.task] > 1 else ""
                self._places[id(result)] = row_name(result.case, result.seed) + again, column.title
        texts = Counter[str]()
        self.causes: list[str] = []  # their topics
        for cause in report.causes:
            texts[cause.text] += 1  # failures that nothing explains are worded alike
            self.causes.append(topic(f"cause {texts[cause.text]}", cause.text))

    def row(self, result: CaseResult) -> str:
        return self._places[id(result)][0]

    def cell(self, result: CaseResult) -> str:
        row, run = self._places[id(result)]
        return address(case=row, on=run, **{"in": result.mode})
