"""A draw is a list of named choices. Steering makes them at first, and shrinking makes them again."""

import random
import re
from collections import Counter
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

    def size(self, name: str, most: int, least: int = 1) -> int:
        options = tuple(size for size in _SIZES if least <= size <= max(most, least))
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


class Steering:
    """Favours what has been drawn least in this precision, and shuns what keeps coming back unjudged."""

    def __init__(self, seed: str) -> None:
        self._random = random.Random(seed)
        self._drawn: Counter[tuple[object, str, object]] = Counter()
        self._tried: Counter[tuple[str, object]] = Counter()
        self._judged: Counter[tuple[str, object]] = Counter()

    def picker(self) -> Picker:
        precision = None

        def answer(question: Question) -> Any:
            nonlocal precision
            topic, shares = question.topic, Counter(question.options)
            weights = [
                share
                / (1 + self._drawn[precision, topic, option] / share)
                * self._fruitfulness(topic, option)
                for option, share in shares.items()
            ]
            (chosen,) = self._random.choices(list(shares), weights)
            self._drawn[precision, topic, chosen] += 1
            precision = chosen if topic == "loop/precision" else precision
            return chosen

        return Picker(answer)

    def learn(self, choices: Choices, *, judged: bool) -> None:
        taken = {(question.topic, answer) for question, answer in choices.items()}
        self._tried.update(taken)
        self._judged.update(taken if judged else ())

    def _fruitfulness(self, topic: str, option: object) -> float:
        """Never 0, since it may have been the company of this option that was refused."""
        return ((self._judged[topic, option] + 1) / (self._tried[topic, option] + 1)) ** 3
