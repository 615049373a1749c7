"""A draw is a list of named choices. Steering makes them at first, and shrinking makes them again."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

T = TypeVar("T", bound=Hashable)

# Kernels change at the width of a vector, a tile or a block, so these and their neighbours come up most.
_BOUNDARIES = [2**power + beside for power in range(3, 17) for beside in (-1, 0, 1)]
_SIZES = sorted(
    [1, 2, 3, 4] * 2 + [*range(1, 21), 24, 40, 48, 96, 100, 192, 384, 1000, 3073, *_BOUNDARIES * 2]
)


@dataclass(frozen=True)
class Question:
    path: str  # such as "layer2/conv/stride", so that an answer keeps its meaning when others change
    options: tuple[Any, ...]  # the simplest first. One that is repeated is likelier
    is_size: bool = False  # its options only keep a draw cheap, and any other size would do

    @property
    def topic(self) -> str:
        """The same wherever in the model it is asked."""
        return re.sub(r"\d", "", "/".join(self.path.split("/")[-2:]))


Choices = dict[Question, Any]


@dataclass(frozen=True)
class Picker:
    answer: Callable[[Question], Any]
    made: Choices = field(default_factory=dict)
    place: str = ""

    def __call__(self, name: str, *options: T) -> T:
        return self._ask(Question(self.place + name, options))  # type: ignore[no-any-return]

    def once_in(self, times: int, name: str) -> bool:
        return self(name, *[False] * (times - 1), True)

    def size(self, name: str, most: int) -> int:
        options = tuple(size for size in _SIZES if size <= max(most, 1))
        return int(self._ask(Question(self.place + name, options, is_size=True)))

    def unrecorded(self, name: str, *options: T) -> T:
        """A choice that only bounds the sizes that are drawn, so that there is nothing in it to shrink."""
        return self.answer(Question(self.place + name, options))  # type: ignore[no-any-return]

    def within(self, name: str) -> "Picker":
        return replace(self, place=f"{self.place}{name}/")

    def _ask(self, question: Question) -> Any:
        self.made[question] = self.answer(question)
        return self.made[question]


def by_path(choices: Choices) -> dict[str, Any]:
    """Those that are not the simplest."""
    return {question.path: answer for question, answer in choices.items() if answer != question.options[0]}


def replaying(answers: Mapping[str, Any]) -> Picker:
    """Where an answer is missing, or no longer on offer, the simplest stands in."""

    def answer(question: Question) -> Any:
        given = answers.get(question.path, question.options[0])
        return given if question.is_size or given in question.options else question.options[0]

    return Picker(answer)


_Option = tuple[str, object]  # a topic and an answer
_PRESUMED_GUILT = 0.2
_ENOUGH_JUDGED, _LEAST_BOLDNESS = 0.6, 0.3
_MEMORY = 16  # draws


class Steering:
    """Favours what has been drawn least in this precision, and shuns what the backend seems to refuse.

    A refusal does not say which choice it is about, so the blame goes by what else is known of each. While
    most draws are refused, most choices stay the simplest, which leaves few suspects.
    """

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self._drawn: Counter[tuple[object, str, object]] = Counter()
        self._cleared: Counter[_Option] = Counter()
        self._blame: defaultdict[_Option, float] = defaultdict(float)
        self._judged = 1.0  # the share of the latest draws

    def picker(self) -> Picker:
        precision, boldness = None, max(self._judged / _ENOUGH_JUDGED, _LEAST_BOLDNESS)

        def answer(question: Question) -> Any:
            nonlocal precision
            topic, shares = question.topic, Counter(question.options)
            if not question.is_size and self._random.random() > boldness:
                return question.options[0]
            weights = [
                share
                / (1 + self._drawn[precision, topic, option] / share)
                * (1 - self._guilt((topic, option))) ** 3
                for option, share in shares.items()
            ]
            (chosen,) = self._random.choices(list(shares), weights)
            self._drawn[precision, topic, chosen] += 1
            precision = chosen if topic == "loop/precision" else precision
            return chosen

        return Picker(answer)

    def learn(self, choices: Choices, *, judged: bool) -> None:
        guilt = {(q.topic, x): self._guilt((q.topic, x)) for q, x in choices.items() if not q.is_size}
        self._judged += (judged - self._judged) / _MEMORY
        self._cleared.update(guilt.keys() if judged else ())
        refusal = 1 - math.prod(1 - each for each in guilt.values())
        for option, each in guilt.items() if not judged else ():
            self._blame[option] += each / refusal

    def _guilt(self, option: _Option) -> float:
        """How likely this option alone is to get a draw refused. Never 1, so each is tried again."""
        return (self._blame[option] + _PRESUMED_GUILT) / (self._blame[option] + self._cleared[option] + 1)
