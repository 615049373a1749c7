"""What every result offers, whether it is of a case of the suite or of a user's own model."""

from collections.abc import Iterator

import msgspec

from conformance.errors import printable
from conformance.results.finding import Status, exit_status


class Result:
    """Its kinds are msgspec structs that have these three fields."""

    __slots__ = ()

    status: Status
    stage: str | None
    diagnosis: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether the step was shown to be right. An inconclusive result is not ok."""
        return exit_status([self.status]) == 0

    def assert_ok(self) -> None:
        """Raises an AssertionError that holds the summary, unless the result is ok."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(self.summary())

    def summary(self) -> str:
        """The result in words: its status, what is wrong, and the causes that fit."""
        return "\n  ".join(map(printable, self._lines()))

    def to_json(self) -> str:
        """All of the result, with the findings that the summary leaves out."""
        return msgspec.json.encode(self).decode()

    def _lines(self) -> Iterator[str]:
        raise NotImplementedError
