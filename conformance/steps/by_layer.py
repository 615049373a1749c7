"""Sorts what a check found by layer, for `CheckResult.layers`. Nothing here bears on the verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from conformance.results.check import CheckResult, LayerScores
from conformance.results.finding import LIMIT, WORST, Finding, Place
from conformance.steps.draft import Draft, restated

_STAGES = ("forward", "gradient", "buffers", "update")


class Anatomy(NamedTuple):
    owners: Mapping[str, Sequence[str]]  # the layers of each tensor, as the model lists them
    ran: Sequence[str]  # layers, in order
    is_observed: bool = True  # that order was seen, and is not just how someone listed them

    def order(self) -> list[str]:
        """A layer that was not seen to run follows the one that the model lists before it."""
        places = {name: (at, 0) for at, name in enumerate(dict.fromkeys(self.ran))}
        place = (-1, 0)
        for name in self._listed():
            place = places.setdefault(name, (place[0], len(places)))
        return sorted(places, key=places.__getitem__)

    def is_running_order(self) -> bool:
        """Compiled code, for one, hides most of it."""
        listed = self._listed()
        return self.is_observed and 2 * len(set(self.ran).intersection(listed)) > len(listed)

    def _listed(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.owners.values() for name in names)


def layer_of(tensor: str, root: str = "") -> str:
    """A tensor that the model holds itself is a layer of its own, as it may be used anywhere."""
    module = tensor.rpartition(".")[0]
    return tensor if module == root else module


def score_of(gap: float, agrees: float) -> float:
    """A relative gap on the scale of a score."""
    score = LIMIT * gap / (agrees + 1e-300)
    return float(f"{score:.3g}") if gap < WORST > score else WORST


def with_layers(result: CheckResult, draft: Draft, anatomy: Anatomy) -> CheckResult:
    places = {name: at for at, name in enumerate(anatomy.order())}
    found: dict[str, dict[str, Finding]] = defaultdict(dict)
    entries = (*_of_rows(draft, anatomy), *_of_points(draft, places))
    for layer, stage, each in sorted(entries, key=lambda entry: places.get(entry[0], len(places))):
        worst = found[draft.joined.get(layer, layer)]
        if not (each.ok and each.group == "repeat"):  # a wrong step repeats too
            worst[stage] = max(worst.get(stage, each), each, key=_badness)
    layers = tuple(LayerScores(name, {x: own[x] for x in _STAGES if x in own}) for name, own in found.items())
    return replace(result, layers=layers, in_running_order=bool(layers) and anatomy.is_running_order())


def _of_rows(draft: Draft, anatomy: Anatomy) -> Iterator[tuple[str, str, Finding]]:
    for row in draft.rows:
        # A parameter that the step's setup leaves out gets no update.
        stage = "update" if row.group == "parameters" and row.stage == "setup" and not row.ok else row.stage
        if stage not in _STAGES[1:] or row.group in ("kernels", "derivative"):  # those name no tensor
            continue
        if (agrees := draft.agreeing.get(Place(row.stage, row.tensor, row.step or 0))) is not None:
            row = replace(row, score=score_of(row.gap or 0.0, agrees))
        param = row.tensor if row.tensor in anatomy.owners else row.tensor.rpartition("/")[0]  # of a slot
        yield from ((layer, stage, _on_scale(row)) for layer in anatomy.owners.get(param, ()))


def _of_points(draft: Draft, places: Mapping[str, int]) -> Iterator[tuple[str, str, Finding]]:
    """They did not count in the verdict, so none may say more than it does."""
    states = {(row.stage, row.state) for row in draft.rows}
    is_amiss = not all(row.ok for row in draft.rows)
    first = places.get(draft.layer or "", 0)
    for layer, point in draft.points:
        if point.stage == "forward" and not point.ok and places.get(layer, first) < first:
            continue  # it starts before the layer at fault, and ends after it
        if point.ok or (point.stage, "differs") in states:
            yield layer, point.stage, _on_scale(point)
        elif (point.stage, "doubtful") in states or (point.state == "doubtful" and is_amiss):
            yield layer, point.stage, _on_scale(restated(point, "doubtful"))


def _on_scale(found: Finding) -> Finding:
    """What a pattern has proved wrong may lie within the limit, and then its score says nothing."""
    return found if found.score is None or found.ok == (found.score <= LIMIT) else replace(found, score=None)


def _badness(found: Finding) -> tuple[bool, bool, float]:
    return not found.ok, found.state == "differs", -1.0 if found.score is None else found.score
