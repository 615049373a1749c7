"""How statuses, scores and texts are shown."""

import re

from markupsafe import Markup, escape

from conformance.errors import printable, printable_lines
from conformance.report.view import STATUSES
from conformance.results.finding import Finding

NOT_RUN = "not run"
SIGNS = dict(zip((*STATUSES, NOT_RUN), "✓≈K–?✕!○", strict=True))  # a status is not told by colour alone

_OFF_THE_SCALE = 1e20  # a score this high stands for no number, or for a bound of zero
_CODE = re.compile(r"`([^`\n]+)`")  # results.js has this too


def prose(text: str) -> Markup:
    """What stands between backticks is code. Nothing else is markup."""
    return Markup(_CODE.sub(r"<code>\1</code>", str(escape(printable(text)))))


def verbatim(text: str) -> Markup:
    return escape("\t".join(map(printable_lines, text.split("\t"))))


def score(finding: Finding) -> str:
    if finding.score is None:
        return ""
    if finding.score < _OFF_THE_SCALE:
        return f"{finding.score:g}" if finding.score < 1e5 else f"{finding.score:.1e}"
    return finding.non_finite or "off the scale"
