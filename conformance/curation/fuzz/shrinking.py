"""Makes a failing draw as small as it can be while it still fails in the same way."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from conformance.curation.fuzz.choices import Choices, Picker, by_path, replaying
from conformance.curation.fuzz.draws import draw
from conformance.errors import InputError
from conformance.spec import Case, Shape
from conformance.spec.layers import output_shape
from conformance.spec.needs import unmet

Answers = dict[str, Any]  # by path
_NESTED = re.compile(r"(layer\d/)(\w+/)(\w/)kind")  # a layer in a branch, which may stand in for the whole


@dataclass(frozen=True)
class Draw:
    case: Case
    choices: Choices

    @classmethod
    def of(cls, pick: Picker, name: str) -> "Draw":
        return cls(draw(pick, name), pick.made)

    @property
    def sizes(self) -> dict[str, int]:
        """Those that are not the least, by their names, such as `outputs`."""
        return {
            q.path.rpartition("/")[2]: size
            for q, size in self.choices.items()
            if q.is_size and size != q.options[0]
        }

    def without(self, cause: "Draw") -> Iterator["Draw"]:
        """Itself without the settings that `cause` needs, and with no size as large as its largest."""
        settings = {(q.topic, x) for q, x in cause.choices.items() if x != q.options[0] and not q.is_size}
        most = max(cause.sizes.values(), default=1) - 1
        plainer = {q: x for q, x in self.choices.items() if (q.topic, x) not in settings}
        smaller = {q: min(x, most) if q.is_size and most else x for q, x in self.choices.items()}
        for choices in (plainer, smaller):
            with suppress(InputError):
                if (other := Draw.of(replaying(by_path(choices)), self.case.name)).case != self.case:
                    yield other

    @property
    def complexity(self) -> tuple[int, int, int]:
        """Every step of shrinking lowers it, so that shrinking ends."""
        sizes = (answer for question, answer in self.choices.items() if question.is_size)
        ranks = (q.options.index(answer) for q, answer in self.choices.items() if not q.is_size)
        return len(self.case.model), sum(ranks), sum(sizes)


def supported(drawn: Draw, supports: Sequence[str]) -> tuple[Draw, Choices]:
    """The draw without the choices that an adapter cannot translate, as far as they can go, and those."""
    culprits: Choices = {}
    for question, answer in reversed(drawn.choices.items()):  # or the axes would be blamed for a convolution
        if not (lacking := unmet(drawn.case, supports)):
            break
        answers = by_path(drawn.choices)
        if question.is_size or answers.pop(question.path, None) is None:
            continue
        with suppress(InputError):
            other = Draw.of(replaying(answers), drawn.case.name)
            if len(unmet(other.case, supports)) < len(lacking):
                drawn, culprits[question] = other, answer
    return drawn, culprits


def shrink(failing: Draw, fails: Callable[[Case], bool]) -> Iterator[Draw]:
    """Ever smaller draws that fail. The name stays, so that the numbers do wherever the shapes do."""
    best, tried = failing, {failing.case}

    while True:
        start = best
        for answers in _edits(lambda: best):
            try:
                smaller = Draw.of(replaying(answers), failing.case.name)
            except InputError:
                continue
            if smaller.complexity < best.complexity and smaller.case not in tried:
                tried.add(smaller.case)
                if fails(smaller.case):
                    yield (best := smaller)
        if best is start:
            return


def _edits(best: Callable[[], Draw]) -> Iterator[Answers]:
    """Each is an edit of the best draw so far. The boldest come first, since a run may take seconds."""

    def without(paths: list[str]) -> Answers:
        return {path: answer for path, answer in by_path(best().choices).items() if path not in paths}

    def by_halves(paths: list[str]) -> Iterator[Answers]:
        before = best()
        yield without(paths)
        if best() is before and len(paths) > 1:
            yield from by_halves(paths[: len(paths) // 2])
            yield from by_halves(paths[len(paths) // 2 :])

    def changed(*, sizes: bool) -> list[str]:
        answers = by_path(best().choices)
        return [q.path for q in best().choices if q.path in answers and q.is_size == sizes]

    yield from by_halves([path for path in changed(sizes=False) if path.startswith("loop/")])
    for path in reversed([path for path in changed(sizes=False) if path.endswith(("/kind", "/lookup"))]):
        yield without([path])
    for place, kind, branch in [
        found.groups() for path in changed(sizes=False) if (found := _NESTED.fullmatch(path))
    ]:
        inner, answers = f"{place}{kind}{branch}", by_path(best().choices)
        yield answers | {
            path.replace(inner, place): x for path, x in answers.items() if path.startswith(inner)
        }
    for _ in best().case.model[1:]:
        yield _from_second_layer(best())
    for axis in reversed(range(len(best().case.data.shape))):
        if len(shape := best().case.data.shape) > 2:
            yield by_path(best().choices) | _of_shape(shape[:axis] + shape[axis + 1 :])
    yield from by_halves(changed(sizes=False))
    yield from by_halves(changed(sizes=True))
    for question, answer in best().choices.items():
        simpler = dict.fromkeys(question.options)
        if question.is_size:
            yield from ({**by_path(best().choices), question.path: n} for n in _smaller_sizes(answer))
        elif answer in simpler and not question.path.endswith("/kind"):
            earlier = list(simpler)[1 : list(simpler).index(answer)][:3]
            yield from ({**by_path(best().choices), question.path: option} for option in earlier)


def _smaller_sizes(size: int) -> list[int]:
    """The smallest first. A fault may need a multiple of a vector's width, or one more than that."""
    candidates = {2, 3, 4, 5, size // 2, size * 3 // 4, size - 1}
    candidates |= {2**power + beside for power in range(3, 17) for beside in (0, 1)}
    return sorted(n for n in candidates if 1 < n < size)


def _from_second_layer(failing: Draw) -> Answers:
    """The data takes the shape that the first layer gave it."""
    answers, case = by_path(failing.choices), failing.case
    shape = output_shape(case.model[:1], case.data.shape)
    first = next((path for path in answers if path.endswith(("/kind", "/lookup"))), None)
    return {path: x for path, x in answers.items() if path != first} | _of_shape(shape)


def _of_shape(shape: Shape) -> Answers:
    return {"data/axes": len(shape)} | {f"data/length{axis}": length for axis, length in enumerate(shape)}
