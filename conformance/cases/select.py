"""Chooses cases by name, with expressions like pytest's -k."""

import re
from collections.abc import Collection

from conformance.errors import InputError, unknown

_OPERATORS = ("and", "or", "not", "(", ")")


def select_names(expression: str, names: Collection[str]) -> set[str]:
    """A word stands for the case of that name, or else for all whose names contain it."""
    tokens = re.findall(r"[()]|[^\s()]+", expression.lower())
    words = [token for token in tokens if token not in _OPERATORS]

    def take(token: str) -> bool:
        found = tokens[:1] == [token]
        if found:
            tokens.pop(0)
        return found

    def alternatives() -> set[str]:
        chosen = conjunction()
        return chosen | alternatives() if take("or") else chosen

    def conjunction() -> set[str]:
        chosen = operand()
        return chosen & conjunction() if take("and") else chosen

    def operand() -> set[str]:
        if take("not"):
            return set(names) - operand()
        if take("("):
            chosen = alternatives()
            if take(")"):
                return chosen
        elif tokens and tokens[0] not in _OPERATORS:
            word = tokens.pop(0)
            return {word} if word in names else {name for name in names if word in name}
        raise malformed

    malformed = InputError(
        f"cannot read -k {expression!r}: join parts of names with and, or, not and brackets"
    )
    chosen = alternatives()
    if tokens:
        raise malformed
    for word in words:  # beside a word that does match, a typo would lose cases unseen
        if not any(word in name for name in names):
            raise unknown("case", word, {*names, *(name.partition("/")[0] for name in names)})
    if not chosen:
        raise InputError(f"-k {expression!r} matches no case")
    return chosen
