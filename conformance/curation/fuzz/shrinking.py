"""Makes a failing draw as small as it can be while it still fails in the same way."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from conformance.curation.fuzz.choices import by_path, replaying
from conformance.curation.fuzz.draws import Draw
from conformance.errors import InputError
from conformance.spec import Case, Shape
from conformance.spec.layers import output_shape

Answers = dict[str, Any]  # by path
_NESTED = re.compile(r"(layer\d/)(\w+/)(\w/)kind")  # a layer in a branch, which may stand in for the whole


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
