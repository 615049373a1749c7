"""One call on the host: run what fits, report, archive, and say whether to call again."""

import argparse
import hashlib
import io
import math
import shlex
import shutil
import subprocess
import sys
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import click
import msgspec

from conformance.cli import output, subcommand
from conformance.errors import InputError
from conformance.files import write_atomically
from conformance.report.folders import RUN
from conformance.results import run as stored
from conformance.results.text import counted
from conformance.runner.backends import load_adapter
from conformance.runner.case_files import load_cases
from conformance.runner.plan import plan
from offline import host
from offline.main import SCRATCH, STATE, archive_of
from offline.packages import Refusal
from offline.pieces import Outcome, Piece, Run, in_order, run_until

# Results in a piece: few, since a cut piece starts over, but enough to be worth starting each mode's workers.
PIECE = {"torch": 120, "jax": 40}
REPORT_SECONDS = 20  # for each of two, so that 9 minutes of cases end in under 10


class State(msgspec.Struct):
    """What every call has to agree on, for the pieces to be parts of the same runs."""

    code: str
    arguments: list[str]
    shards: dict[str, int]  # by the run's name
    too_long: dict[str, float] = {}  # the minutes in which the last call finished no piece of that run


def call(folder: Path, site: Path, options: argparse.Namespace, arguments: list[str], deadline: float) -> int:
    conformance, say = [sys.executable, str(site)], partial(tell, folder)
    runs = [Run(backend, options.device, every, folder) for every in (False, True) for backend in PIECE]
    try:
        sizes = {run: size(run, arguments) for run in runs}
        shards = {run.name: math.ceil(sizes[run] / PIECE[run.backend]) for run in runs}
        state = resume(folder, State(code_in(site), ["--device", options.device, *arguments], shards))
        split_what_was_too_long(state, options.minutes, sizes)
        save(folder, state)
        (folder / "logs").mkdir(exist_ok=True)
        (folder / "host.txt").write_text(host.description(site), "utf-8")
        jobs = options.jobs or host.pieces_at_once(options.device)
        now = f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
        say(f"{now}: {shlex.join(state.arguments)}, {counted(jobs, 'piece')} at a time")

        pieces = in_order({run: state.shards[run.name] for run in runs})
        outcome = run_until(deadline, pieces, [*conformance, "run", *arguments], jobs, say)
        state.too_long = {piece.run.name: options.minutes for piece in outcome.too_long}
        save(folder, state)
        if outcome.too_long and all(piece.of == sizes[piece.run] for piece in outcome.too_long):
            reason = "not even one case fits in a call; raise --minutes"
            outcome.broken = dict.fromkeys((p for p in pieces if not p.done), reason) | outcome.broken
        for run in runs:
            mark_unless_begun(run, outcome.refusal(run) or "its turn has not come; call the pack again")

        status = report(folder, conformance, strict="--strict" in arguments)
        say(summary(folder, runs, pieces, outcome))
        write_archive(folder)
    except (InputError, click.UsageError) as error:
        raise Refusal(error) from None
    return 130 if outcome.interrupted else 2 if outcome.broken and status != 1 else status


def tell(folder: Path, text: str) -> None:
    with (folder / "logs/calls.log").open("a", encoding="utf-8") as log:
        print(text, file=log)
    output.say(text)


# Planning


def size(run: Run, arguments: list[str]) -> int:
    """How many results the run has. Bad arguments show here, before any time is spent."""
    given = subcommand("run").make_context("run", [*arguments, run.backend]).params
    cases = load_cases(given["file"]).select(given["expression"])
    adapter, modes, seeds = load_adapter(run.backend), given["modes"], given["seeds"]
    return len(plan(adapter, run.device, cases, modes, every_mode=run.every_mode, seeds=seeds))


def code_in(site: Path) -> str:
    """A wheel's RECORD has the hash of each of its files."""
    return hashlib.sha256(next(site.glob("train_conformance-*/RECORD")).read_bytes()).hexdigest()[:16]


def resume(folder: Path, state: State) -> State:
    if not (folder / STATE).exists():
        return state
    try:
        earlier = msgspec.json.decode((folder / STATE).read_bytes(), type=State)
    except msgspec.DecodeError as error:
        raise InputError(f"{folder / STATE} is damaged or not of this command: {error}") from None
    if (earlier.code, earlier.arguments) == (state.code, state.arguments):
        return earlier
    if any(folder.glob("results/**/results.jsonl")):
        other = "another pack" if earlier.code != state.code else shlex.join(earlier.arguments)
        raise InputError(f"{folder} was begun with {other}; go on with that, or pass another --out")
    # It holds only notes of what did not run, perhaps on a device that was misspelt.
    shutil.rmtree(folder / "results", ignore_errors=True)
    return state


def save(folder: Path, state: State) -> None:
    write_atomically(folder / STATE, [msgspec.json.encode(state)])


def split_what_was_too_long(state: State, minutes: float, sizes: dict[Run, int]) -> None:
    """Or no call would get further. Only equal shards join, so the whole run starts over."""
    for run, most in sizes.items():
        if minutes <= state.too_long.pop(run.name, 0):
            state.shards[run.name] = min(2 * state.shards[run.name], most)


# What a call leaves


def mark_unless_begun(run: Run, reason: str) -> None:
    """So that no report can take the other runs for the whole. The first piece to begin removes it."""
    if not run.begun:
        run.home.mkdir(parents=True, exist_ok=True)
        note = stored.Run(backend=run.backend, device=run.device, not_run=reason)
        write_atomically(run.home / RUN, [msgspec.json.encode(note)])


def report(folder: Path, conformance: list[str], strict: bool) -> int:
    """The report's exit status. Without a report nothing was shown, and none is left from an earlier call."""
    statuses = []
    for file in (folder / "report.txt", folder / "report.html"):
        file.unlink(missing_ok=True)
        command = [*conformance, "report", str(folder / "results"), "-o", str(file), *["--strict"] * strict]
        try:
            statuses.append(subprocess.run(command, timeout=REPORT_SECONDS).returncode)
        except subprocess.TimeoutExpired:
            tell(folder, f"There was no time for {file.name}; `conformance report` makes it at home.")
    return statuses[0] if statuses and statuses[0] >= 0 else 3


def summary(folder: Path, runs: list[Run], pieces: list[Piece], outcome: Outcome) -> str:
    left, lines = [piece for piece in pieces if not piece.done], [""]
    for run in runs:
        total, undone = (sum(piece.run == run for piece in each) for each in (pieces, left))
        refusal = outcome.refusal(run)
        lines.append(
            f"{run.name:12} {f'NOT RUN: {refusal}' if refusal else f'{total - undone} of {total} done'}"
        )
    stopped = (f"{x.run.name}: {why}" for x, why in outcome.broken.items() if not outcome.refusal(x.run))
    lines += dict.fromkeys(stopped)
    if (text := folder / "report.txt").exists():  # it ends with the counts and versions of each run
        counts = text.read_text("utf-8").strip().rpartition("\n\n")[2]
        lines += [line for line in counts.splitlines() if line[0] != " " and "NOT RUN" not in line]
    lines.append(f"The results, logs and report are in {archive_of(folder)}")
    if any(map(outcome.worth_trying, left)):
        if outcome.too_long:
            lines.append("No piece finished. Without more --minutes, the next call takes smaller ones.")
        return "\n".join([*lines, f"CALL AGAIN: {len(left)} of {len(pieces)} pieces are left."])
    if left:
        return "\n".join([*lines, "STOPPED: the rest cannot run. Once that is mended, another call goes on."])
    return "\n".join([*lines, "FINISHED: every piece has run."])


def write_archive(folder: Path) -> None:
    content = io.BytesIO()
    with ZipFile(content, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for entry in sorted(set(folder.iterdir()) - {folder / SCRATCH}):
            for file in (entry, *sorted(entry.rglob("*"))):
                if file.is_file() and file.parent.name != ".locks":
                    archive.write(file, file.relative_to(folder))
    write_atomically(archive_of(folder), [content.getvalue()])
