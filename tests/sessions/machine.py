"""A machine to run the real nox on, where a test decides which programs exist and what they answer.

nox, uv and the environments are real. The slow steps (`uv pip install`, `conformance`, `pytest`) are
recorded instead of run.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# One line per call: its arguments and its variables, as JSON.
RECORDER = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
LINUX = ("Linux", "x86_64")
APPLE_SILICON = ("Darwin", "arm64")
INTEL_MAC = ("Darwin", "x86_64")


@dataclass
class Call:
    args: list[str]
    env: dict[str, str]


class Machine:
    """A checkout, on a machine with no GPU and no package settings until a test adds them."""

    def __init__(self, checkout: Path, home: Path) -> None:
        self.checkout, self.home = checkout, home
        self.env = {
            "HOME": str(home),
            "PATH": os.pathsep.join([str(home / "bin"), str(Path(sys.executable).parent), os.defpath]),
            "PIP_CONFIG_FILE": os.devnull,
            "UV": str(home / "bin/uv"),
            "UV_PYTHON_DOWNLOADS": "never",
            "XDG_CACHE_HOME": str(home.parents[1] / "cache"),  # tests share what was learnt of each Python
        }
        (home / "bin").mkdir(parents=True)
        self.program("nvidia-smi", "echo No devices were found; exit 6")
        self.program("pyenv", f'[ "$2" = 3.10 ] && echo "{sys.prefix}"')
        self.program("conformance", self.recording("conformance"))
        self.program("pytest", self.recording("pytest"))
        self.program("uv", f'[ "$1" = pip ] || exec "{real_uv()}" "$@"\n{self.recording("uv")}')

    def program(self, name: str, script: str) -> None:
        path = self.home / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def recording(self, name: str) -> str:
        return f'"{sys.executable}" -S -c \'{RECORDER}\' "$@" >> "{self.home}/{name}.calls"'

    def edit(self, file: str, old: str, new: str) -> None:
        text = (self.checkout / file).read_text("utf-8")
        assert old in text
        (self.checkout / file).write_text(text.replace(old, new), "utf-8")
        # Python trusts its bytecode after an edit that keeps the size and falls in the same second.
        shutil.rmtree(self.checkout / "__pycache__", ignore_errors=True)

    def add_gpu(self) -> None:
        self.program("nvidia-smi", "echo NVIDIA GeForce RTX 2080 Ti, 580.65.06")

    def nox(self, *args: str, host: tuple[str, str] = LINUX) -> tuple[int, str]:
        pretend = f"platform.system = lambda: {host[0]!r}; platform.machine = lambda: {host[1]!r}"
        main = f"import platform, nox.__main__; {pretend}; nox.__main__.main()"
        command = [sys.executable, "-c", main, *args]
        done = subprocess.run(command, cwd=self.checkout, env=self.env, capture_output=True, text=True)
        return done.returncode, done.stderr + done.stdout

    def succeeds(self, *args: str, host: tuple[str, str] = LINUX) -> str:
        status, log = self.nox(*args, host=host)
        assert status == 0, log
        return log

    def fails(self, *args: str, host: tuple[str, str] = LINUX) -> str:
        status, log = self.nox(*args, host=host)
        assert status == 1, log
        return log

    def calls(self, name: str) -> list[Call]:
        log = self.home / f"{name}.calls"
        return [Call(*json.loads(line)) for line in log.read_text().splitlines()] if log.exists() else []

    def commands(self, name: str) -> list[str]:
        return [" ".join(call.args) for call in self.calls(name)]

    def old_results(self, folder: str) -> Path:
        path = self.checkout / folder
        path.mkdir(parents=True)
        (path / "run.json").write_text("{}")
        (path / "results.jsonl").write_text("{}")
        return path


def real_uv() -> str:
    from uv import find_uv_bin  # not at the top: collecting the tests must not need it

    return find_uv_bin()
