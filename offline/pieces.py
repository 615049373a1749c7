"""A piece is one `conformance run --shard`. Its result files alone say whether it is done."""

import json
import math
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from conformance.report.folders import RESULTS, RUN


@dataclass(frozen=True)
class Run:
    backend: str
    device: str
    every_mode: bool
    folder: Path  # of the whole call

    @property
    def name(self) -> str:
        return self.backend + " --all" * self.every_mode

    @property
    def out(self) -> Path:
        """Apart, or --all would replace the results of the default run."""
        return self.folder / "results" / ("all" if self.every_mode else "default")

    @property
    def home(self) -> Path:
        return self.out / f"{self.backend}-{self.device.replace(':', '')}"

    @property
    def begun(self) -> bool:
        return any(self.home.rglob(RESULTS))


@dataclass(frozen=True)
class Piece:
    run: Run
    number: int
    of: int

    @property
    def name(self) -> str:
        return f"{self.run.name} {self.number}/{self.of}"

    @property
    def arguments(self) -> list[str]:
        run, shard = self.run, f"{self.number}/{self.of}"
        return [*run.name.split(), "--device", run.device, "--shard", shard, "--out", str(run.out)]

    @property
    def log(self) -> Path:
        return self.run.folder / f"logs/{self.run.backend}-{self.run.out.name}-{self.number}-of-{self.of}.log"

    @property
    def done(self) -> bool:
        folder = self.run.home / f"shard-{self.number}-of-{self.of}" if self.of > 1 else self.run.home
        try:
            planned = json.loads((folder / RUN).read_bytes()).get("planned", math.inf)
            return bool((folder / RESULTS).read_bytes().count(b"\n") >= planned)
        except FileNotFoundError:
            return False


@dataclass
class Outcome:
    """Of the pieces that a call began and did not finish."""

    broken: dict[Piece, str] = field(default_factory=dict)  # they ended by themselves, for this reason
    too_long: list[Piece] = field(default_factory=list)  # they were cut in a call that finished none
    interrupted: bool = False

    def refusal(self, run: Run) -> str:
        """Why a run cannot even begin, such as a missing framework or device."""
        reason = next((reason for piece, reason in self.broken.items() if piece.run == run), "")
        return "" if not reason or run.begun else reason

    def worth_trying(self, piece: Piece) -> bool:
        return piece not in self.broken and not self.refusal(piece.run)


def in_order(shards: dict[Run, int]) -> list[Piece]:
    """The default runs first. The frameworks take turns, so that a host that is lost has shown both."""
    pieces = (Piece(run, number, of) for run, of in shards.items() for number in range(1, of + 1))
    return sorted(pieces, key=lambda piece: (piece.run.every_mode, (piece.number - 1) / piece.of))


def run_until(
    deadline: float, pieces: Sequence[Piece], command: Sequence[str], jobs: int, say: Callable[[str], None]
) -> Outcome:
    undone = [piece for piece in pieces if not piece.done]
    outcome, waiting = Outcome(), list(undone)
    running: dict[Piece, tuple[subprocess.Popen[bytes], float]] = {}
    try:
        while True:
            while len(running) < jobs and (piece := next(filter(outcome.worth_trying, waiting), None)):
                waiting.remove(piece)
                running[piece] = start(piece, command), time.monotonic()
            if not running or time.monotonic() >= deadline:
                break
            time.sleep(0.05)
            for piece in [piece for piece, (process, _) in running.items() if process.poll() is not None]:
                process, began = running.pop(piece)
                if not piece.done:
                    outcome.broken[piece] = cause(piece, process.returncode)
                ended = outcome.broken.get(piece, f"done, exit status {process.returncode}")
                say(f"{piece.name}: {ended} ({time.monotonic() - began:.0f} s)")
    except KeyboardInterrupt:
        outcome.interrupted = True
    finally:
        for process, _ in running.values():
            process.kill()  # each result is on disk as soon as it is judged, and the workers follow
    for piece, (process, _) in running.items():
        process.wait()
        if not piece.done:
            say(f"{piece.name}: cut short")
    if not outcome.interrupted and not any(piece.done for piece in undone):
        outcome.too_long = list(running)
    return outcome


def start(piece: Piece, command: Sequence[str]) -> subprocess.Popen[bytes]:
    with piece.log.open("ab", buffering=0) as log:
        log.write(f"$ conformance run {piece.name}\n".encode())
        whole = [*command, *piece.arguments]
        return subprocess.Popen(whole, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT)


def cause(piece: Piece, status: int) -> str:
    last_try = piece.log.read_text("utf-8", "replace").rpartition("$ conformance run ")[2]
    if status == 2 and (error := last_try.partition("\nerror: ")[2].strip()):
        return error.splitlines()[0]
    return f"stopped with exit status {status}; see logs/{piece.log.name}"
