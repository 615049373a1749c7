"""Says on standard error what a long check is doing."""

import sys
import time

_PAUSE = 10.0  # seconds between lines, and before the first


class Progress:
    def __init__(self, total: int, *, is_shown: bool) -> None:
        self._total, self._is_shown = total, is_shown
        self._start = self._last = time.monotonic()
        self._doing = ""

    def begin(self, number: int, name: str) -> None:
        self._doing = f"{name}, check {number} of {self._total}"

    def tick(self) -> None:
        if (now := time.monotonic()) - self._last >= _PAUSE:
            self._last = now
            self.say(f"{self._doing}, after {now - self._start:.0f} s")

    def say(self, text: str) -> None:
        if self._is_shown:
            print(f"verify_step: {text}", file=sys.stderr, flush=True)
