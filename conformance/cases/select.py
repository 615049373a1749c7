"""Chooses cases by name, with expressions like pytest's -k."""

import re
import textwrap
from collections import deque
from collections.abc import Collection

from conformance.errors import InputError, unknown

_OPERATORS = ("and", "or", "not", "(", ")")
MOST_BRACKETS = 100  # inside one another


def select_names(expression: str, names: Collection[str]) -> set[str]:
    """A word stands for the case of that name, or else for all whose names contain it."""
    tokens = deque(re.findall(r"[()]|[^\s()]+", expression.lower()))
    meanings = {
        word: {word} if word in names else {name for name in names if word in name}
        for word in dict.fromkeys(tokens)
        if word not in _OPERATORS
    }
    shown = repr(textwrap.shorten(expression, 200, placeholder=" ..."))
    malformed = InputError(f"cannot read -k {shown}: join parts of names with and, or, not and brackets")

    def take(token: str) -> bool:
        found = bool(tokens) and tokens[0] == token
        if found:
            tokens.popleft()
        return found

    def alternatives(depth: int) -> set[str]:
        if depth > MOST_BRACKETS:
            raise InputError(f"-k nests its brackets deeper than the limit of {MOST_BRACKETS}")
        chosen = conjunction(depth)
        while take("or"):
            chosen |= conjunction(depth)
        return chosen

    def conjunction(depth: int) -> set[str]:
        chosen = set(operand(depth))
        while take("and"):
            chosen &= operand(depth)
        return chosen

    def operand(depth: int) -> set[str]:
        negated = False
        while take("not"):
            negated = not negated
        if take("("):
            chosen = alternatives(depth + 1)
            if not take(")"):
                raise malformed
        elif tokens and tokens[0] in meanings:
            chosen = meanings[tokens.popleft()]
        else:
            raise malformed
        return set(names) - chosen if negated else chosen

    chosen = alternatives(0)
    if tokens:
        raise malformed
    for word, meaning in meanings.items():  # beside a word that does match, a typo would lose cases unseen
        if not meaning:
            raise unknown("case", word, {*names, *(name.partition("/")[0] for name in names)})
    if not chosen:
        raise InputError(f"-k {shown} matches no case")
    return chosen
