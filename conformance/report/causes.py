"""Puts the results that go wrong for one cause together."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

from msgspec import Struct

from conformance.results.case import WRONG, CaseResult, causes
from conformance.results.run import FuzzFinding, RunResults
from conformance.results.text import listed, without_numbers

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"
_FITTED = re.compile(rf"([\w.' ]+) is ({_NUMBER}) instead of ({_NUMBER})")  # as diagnosis words a value


class Cause(Struct, frozen=True, kw_only=True):
    """Results that go wrong for one reason, by their places in the list of results."""

    text: str
    results: list[int]
    also_fits: list[str]  # each of them as well
    presumed: list[int]  # no cause fits them, but they fail in a run, stage and family of this one alone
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


class _Wrong(NamedTuple):
    run: int
    result: CaseResult
    finding: FuzzFinding | None

    @property
    def where(self) -> object:
        return self.run, self.result.stage, self.result.family, _is_finite(self.result)


_Fitting = dict[_Key, str]  # the causes of one result, each as that result words it


def by_cause(together: Sequence[RunResults]) -> list[Cause]:
    """The widest first. A result that several causes fit goes to the one that accounts for the most."""
    wrong = _wrong_by_place(together)
    of_settings = _keys_of_settings(wrong.values())
    fitting = {at: dict(_keys(each, of_settings)) for at, each in wrong.items()}
    groups = _under_widest({at: found for at, found in fitting.items() if found})

    near: dict[object, set[_Key]] = defaultdict(set)
    for key, places in groups.items():
        for at in places:
            near[wrong[at].where].add(key)
    presumed: dict[_Key, list[int]] = defaultdict(list)
    for at, each in ((at, each) for at, each in wrong.items() if not fitting[at]):
        if len(rivals := near[each.where]) == 1:
            presumed[min(rivals)].append(at)
        else:
            key = _Key(_unexplained(each.result), each.run)
            fitting[at] = {key: key.text}
            groups.setdefault(key, []).append(at)

    def cause(key: _Key, places: list[int]) -> Cause:
        text, *others = _shared_causes(key, [fitting[at] for at in places])
        results, finding = sorted(places + presumed[key]), wrong[places[0]].finding
        return Cause(text=text, results=results, also_fits=others, presumed=presumed[key], finding=finding)

    return sorted(starmap(cause, groups.items()), key=lambda each: -len(each.results))


def _wrong_by_place(together: Sequence[RunResults]) -> dict[int, _Wrong]:
    """With the inconclusive draws of a fuzzer's findings."""
    found = []
    for run, each in enumerate(together):
        findings = each.run.campaign.findings if each.run.campaign else ()
        of_draws = {draw: finding for finding in findings for draw in finding.draws}
        found += [_Wrong(run, result, of_draws.get(result.case)) for result in each.with_older]
    return {at: each for at, each in enumerate(found) if each.finding or each.result.status in WRONG}


def _keys(wrong: _Wrong, of_settings: dict[tuple[int, str], _Key]) -> Iterator[tuple[_Key, str]]:
    run, result, finding = wrong
    if finding:
        yield _Key(finding.cause), finding.cause
    elif result.status == "error":
        yield from ((_Key(without_numbers(text)), text) for text in result.contract or causes(result))
    else:
        for text in result.diagnosis:
            yield of_settings[run, fit.setting] if (fit := _fit(text)) else _Key(text), text
        yield from ((_Key(text), text) for text in result.contract)


def _is_finite(result: CaseResult) -> bool:
    return not (result.failures and result.failures[0].non_finite)


def _unexplained(result: CaseResult) -> str:
    return causes(result)[0] + ("" if _is_finite(result) else "; values are NaN or infinite")


def _fit(text: str) -> _Fit | None:
    found = _FITTED.fullmatch(text)
    return _Fit(found[1], float(found[2]), float(found[3])) if found else None


def _keys_of_settings(wrong: Iterable[_Wrong]) -> dict[tuple[int, str], _Key]:
    """By run and setting, the commonest pattern: a schedule or rounding blurs the fit in a few cases."""
    seen: dict[tuple[int, str], Counter[_Key]] = defaultdict(Counter)
    for run, result, _ in wrong:
        for fit in filter(None, map(_fit, result.diagnosis)):
            argument = fit.setting.rpartition(".")[2]  # what is wrong with Adam's eps may be with AdamW's too
            seen[run, fit.setting].update(_Key(each, (argument, result.stage)) for each in fit.patterns)
    return {setting: counts.most_common(1)[0][0] for setting, counts in seen.items()}


def _under_widest(fitting: dict[int, _Fitting]) -> dict[_Key, list[int]]:
    reach = Counter(key for found in fitting.values() for key in found)
    rank = {key: place for place, (key, _) in enumerate(reach.most_common())}
    groups: dict[_Key, list[int]] = defaultdict(list)
    for at, found in fitting.items():
        groups[min(found, key=rank.__getitem__)].append(at)
    return dict(groups)


def _shared_causes(key: _Key, fitting: Sequence[_Fitting]) -> list[str]:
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
