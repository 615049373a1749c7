"""Keeps a session that fails early from leaving old results to pass for new ones. It removes none."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nox.command import CommandFailed


def results_folder(out: Path, backend: str, device: str, shard: str = "1/1") -> Path:
    home = out / f"{backend}-{device.replace(':', '')}"
    split = re.fullmatch(r"(\d+)/(\d+)", shard)
    return home / f"shard-{split[1]}-of-{split[2]}" if split and shard != "1/1" else home


def mark_not_run(folder: Path, backend: str, device: str, reason: str, *, unavailable: bool) -> None:
    """`unavailable`: the backend cannot run on this machine, so the report holds that against nobody."""
    folder.mkdir(parents=True, exist_ok=True)
    run = {"format": 1, "backend": backend, "device": device, "not_run": reason, "unavailable": unavailable}
    name = "not-run.json" if (folder / "results.jsonl").exists() else "run.json"
    (folder / name).write_text(json.dumps(run), "utf-8")


@contextmanager
def never_stale(folder: Path, backend: str, device: str, *, unavailable: bool) -> Iterator[None]:
    """If the block fails before a new run has begun, leave the reason beside the last run's results."""
    run_file = folder / "run.json"

    def last_written() -> int | None:
        return run_file.stat().st_mtime_ns if run_file.exists() else None

    before = last_written()
    try:
        yield
    except BaseException as failure:
        if last_written() == before:
            explained = not isinstance(failure, CommandFailed) and str(failure)
            reason = explained or "its session stopped early; see the output of nox"
            mark_not_run(folder, backend, device, reason, unavailable=unavailable)
        raise
