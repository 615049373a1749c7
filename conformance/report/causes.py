"""Puts the results that go wrong for one cause together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from conformance.results.case import WRONG, CaseResult, causes
from conformance.results.run import FuzzFinding, RunResults
from conformance.results.text import listed

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
_FITTED = re.compile(rf"([\w.' ]+) is ({_NUMBER}) instead of ({_NUMBER})")  # as diagnosis words a value


class Cause(Struct, frozen=True, kw_only=True):
    """Results that go wrong for one reason, by their places in the list of results."""

    text: str
    results: list[int]
    also_fits: list[str]  # each of them as well
    presumed: list[
        int
    ]  # those that no cause fits, but that fail in a run, stage and family of this one alone
    finding: FuzzFinding | None

    @property
    def example(self) -> int:
        return min({*self.results} - {*self.presumed})


class _Key(NamedTuple):
    """What the results of one cause share."""

    text: str
    scope: object = None


class _Fit(NamedTuple):
    setting: str
    value: float
    right: float

    @property
    def patterns(self) -> list[str]:
        """Cases differ in their settings, so one mistake is one factor, or one value, in all of them."""
        if not (self.value and self.right):
            return [f"{self.value:.9g}"]
        ratio = self.value / self.right
        whole = 1 if abs(ratio - 1) < 0.1 else 0  # the digits that matter in 1.001 come after the zeros
        return [f"{whole + float(f'{ratio - whole:.3g}'):.9g} times the right value", f"{self.value:.9g}"]


def by_cause(together: Sequence[RunResults]) -> list[Cause]:
    """The widest first. A result that several causes fit goes to the one that accounts for the most."""
    results = [(run, result) for run, each in enumerate(together) for result in each.with_older]
    findings = {
        (run, draw): finding
        for run, each in enumerate(together)
        for finding in (each.run.campaign.findings if each.run.campaign else ())
        for draw in finding.draws
    }
    wrong = {at: x for at, x in enumerate(results) if x[1].status in WRONG or (x[0], x[1].case) in findings}
    of_settings = _keys_of_settings(list(wrong.values()))

    def keys(run: int, result: CaseResult) -> Iterator[tuple[_Key, str]]:
        if finding := findings.get((run, result.case)):
            yield _Key(finding.cause), finding.cause
        elif result.status == "error":
            for text in result.contract or causes(result):  # a message may quote each case's shapes
                yield _Key(re.sub(r"\b(0x[\da-f]+|\d+(, ?\d+)*)\b", "N", text)), text
        else:
            for text in result.diagnosis:
                yield of_settings[run, fit.setting] if (fit := _fit(text)) else _Key(text), text
            yield from ((_Key(text), text) for text in result.contract)

    fitting = {at: dict(keys(*each)) for at, each in wrong.items()}
    groups = _widest_first({at: found for at, found in fitting.items() if found})

    def haunt(at: int) -> object:
        run, result = wrong[at]
        return run, result.stage, result.family, _is_finite(result)

    near: dict[object, set[_Key]] = defaultdict(set)
    for key, places in groups.items():
        for at in places:
            near[haunt(at)].add(key)
    presumed: dict[_Key, list[int]] = defaultdict(list)
    for at in (at for at, found in fitting.items() if not found):
        if len(rivals := near[haunt(at)]) == 1:
            presumed[min(rivals)].append(at)
        else:
            text = _unexplained(wrong[at][1])
            fitting[at] = {(key := _Key(text, wrong[at][0])): text}
            groups.setdefault(key, []).append(at)
    listing = []
    for key, places in groups.items():
        text, *others = _shared_causes(key, [fitting[at] for at in places])
        run, first = wrong[places[0]]
        listing.append(
            Cause(
                text=text,
                results=sorted(places + presumed[key]),
                also_fits=others,
                presumed=presumed[key],
                finding=findings.get((run, first.case)),
            )
        )
    return sorted(listing, key=lambda cause: -len(cause.results))


def _is_finite(result: CaseResult) -> bool:
    return not (result.failures and result.failures[0].non_finite)


def _unexplained(result: CaseResult) -> str:
    return causes(result)[0] + ("" if _is_finite(result) else "; values are NaN or infinite")


def _fit(text: str) -> _Fit | None:
    found = _FITTED.fullmatch(text)
    return _Fit(found[1], float(found[2]), float(found[3])) if found else None


def _keys_of_settings(wrong: Sequence[tuple[int, CaseResult]]) -> dict[tuple[int, str], _Key]:
    """By run and setting, the commonest pattern: a schedule or rounding blurs the fit in a few cases."""
    seen: dict[tuple[int, str], Counter[_Key]] = defaultdict(Counter)
    for run, result in wrong:
        for fit in filter(None, map(_fit, result.diagnosis)):
            argument = fit.setting.rpartition(".")[2]  # what is wrong with Adam's eps may be with AdamW's too
            seen[run, fit.setting].update(_Key(each, (argument, result.stage)) for each in fit.patterns)
    return {setting: counts.most_common(1)[0][0] for setting, counts in seen.items()}


def _widest_first(fitting: dict[int, dict[_Key, str]]) -> dict[_Key, list[int]]:
    reach = Counter(key for found in fitting.values() for key in found)
    rank = {key: place for place, (key, _) in enumerate(reach.most_common())}
    groups: dict[_Key, list[int]] = defaultdict(list)
    for at, found in fitting.items():
        groups[min(found, key=rank.__getitem__)].append(at)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _shared_causes(key: _Key, fitting: Sequence[dict[_Key, str]]) -> list[str]:
    """This one, and then the others that fit every result."""
    shared = [other for other in fitting[0] if other != key and all(other in found for found in fitting)]
    return [_worded(each, [found[each] for found in fitting]) for each in (key, *shared)]


def _worded(key: _Key, texts: Sequence[str]) -> str:
    fits = list(filter(None, map(_fit, texts)))
    if len(set(texts)) == 1 or not fits:
        return texts[0]  # that of the example
    settings = list(dict.fromkeys(fit.setting for fit in fits))
    verb = "is" if len(settings) == 1 else "are"
    share = sum(key.text in fit.patterns for fit in fits) / len(fits)
    how = key.text + ", in most cases" * (share < 1) if share > 1 / 2 else "wrong, by an amount that varies"
    return f"{listed(settings)} {verb} {how}"
