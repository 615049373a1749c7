"""Building the environment of a nox session: the right Python, the right wheels, and only once."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import nox
from nox.virtualenv import VirtualEnv

ROOT = Path(__file__).resolve().parent
HOST = f"{platform.system()} {platform.machine()}"
PYTHON = "python" if os.name == "nt" else "python3"  # under --no-venv there may be no `python`
PYTORCH_CPU_WHEELS = "https://download.pytorch.org/whl/cpu/torch/"

# The machines that have a wheel of these packages' pinned releases. Other packages install anywhere.
_LINUX = ("Linux x86_64", "Linux aarch64")
_HOSTS = {
    "jax": (*_LINUX, "Darwin arm64", "Windows AMD64"),
    "megengine": ("Linux x86_64", "Darwin x86_64"),
    "mlx": (*_LINUX, "Darwin arm64"),
    "torch": (*_LINUX, "Darwin arm64", "Windows AMD64"),
    "torchrec": _LINUX,
}


@dataclass(frozen=True)
class Environment:
    """What a session installs beside this project."""

    requirements: tuple[str, ...] = ()
    without_dependencies: tuple[str, ...] = ()
    extras: str = ""
    python: str = ">=3.11"
    newest: bool = False  # its requirements float, so it is built anew every time

    @property
    def why_unavailable(self) -> str | None:
        for pin in (*self.without_dependencies, *self.requirements):
            if HOST not in _HOSTS.get(_package(pin), (HOST,)):
                return f"{pin} has no wheel for {HOST}"
        return None

    def unpinned(self, python: str) -> "Environment":
        """With each pin as the least that will do."""
        floors = tuple(pin.removesuffix("+cpu").replace("==", ">=") for pin in self.requirements)
        return replace(self, requirements=floors, python=python, newest=True)


def _package(requirement: str) -> str:
    return re.split(r"[\[=<>]", requirement)[0]


def repinned(session: nox.Session, environment: Environment, versions: Sequence[str]) -> Environment:
    """Each is PACKAGE==VERSION for a package that it pins, or a version of the first: the framework."""
    if versions and session.venv_backend == "none":
        session.error("--no-venv installs nothing, so it cannot choose a version")
    pins = [pin for pin in (*environment.without_dependencies, *environment.requirements) if "==" in pin]
    by_package = {_package(pin): pin for pin in pins}
    changed = {}
    for wish in versions:
        package, _, version = wish.rpartition("==")
        pin = by_package.get(package or next(iter(by_package), ""))
        if pin is None or not re.fullmatch(r"\d[\w.]*", version):
            session.error(
                f"--framework-version {wish}: write 1.2.3 or PACKAGE==1.2.3, for {', '.join(by_package)}"
            )
        changed[pin] = re.sub(r"(?<=[=!]=)\d[\w.]*", version, pin)  # a suffix such as +cpu stays
    return replace(
        environment,
        requirements=tuple(changed.get(pin, pin) for pin in environment.requirements),
        without_dependencies=tuple(changed.get(pin, pin) for pin in environment.without_dependencies),
    )


def install(session: nox.Session, environment: Environment) -> None:
    """Build the session's environment, unless it was built from these very requirements."""
    if session.venv_backend == "none":
        if not shutil.which("conformance"):
            session.error("--no-venv installs nothing: run `pip install .` in the checkout first")
        return
    if environment.why_unavailable:
        session.error(environment.why_unavailable)

    # uv compiles nothing as it installs, and importing a framework from source takes many seconds.
    session.env["PYTHONDONTWRITEBYTECODE"] = None

    python = str(session.python or environment.python)  # --force-python wins
    stamp = Path(session.virtualenv.location, "built-from.txt")
    wanted = f"{environment}\n{python}\n{ROOT}\n{(ROOT / 'pyproject.toml').read_text('utf-8')}"
    if not environment.newest and stamp.exists() and stamp.read_text("utf-8") == wanted:
        session.log("The environment is up to date.")
        return
    if session.run_install(PYTHON, "--version", silent=True, log=False) is None:
        return  # --no-install

    # Start afresh, so that a dropped requirement goes too. The interpreter is found or downloaded here and
    # not by `nox.session(python=...)`, which would fail before the session could mark its old results.
    interpreter = _pyenv_python(python) or python
    VirtualEnv(session.virtualenv.location, interpreter, venv_backend=session.venv_backend).create()
    sources = _wheel_sources(environment)
    options = []
    if environment.newest:  # no requirement can say "any version, but +cpu"; only CUDA builds need Triton
        (no_cuda := stamp.with_name("no-cuda.txt")).write_text("triton<0\n", "utf-8")
        options = ["--constraint", str(no_cuda)]
    session.install(*environment.requirements, *options, "--editable", f".{environment.extras}", env=sources)
    if environment.without_dependencies:
        session.install("--no-deps", *environment.without_dependencies, env=sources)
    stamp.write_text(wanted, "utf-8")


def output_of(*command: str) -> str:
    """What a command printed, or nothing if it is missing or failed."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _pyenv_python(version: str) -> str | None:
    """nox sees only pyenv's active versions: the shims of the others exit with an error."""
    prefix = output_of("pyenv", "prefix", version)
    return f"{prefix}/bin/python" if prefix else None


def _wheel_sources(environment: Environment) -> dict[str, str]:
    """Variables that send uv where the user's pip looks; if that is only PyPI, add PyTorch's CPU wheels."""
    index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or _pip_setting("index-url")
    links = [
        *filter(None, os.environ.get("UV_FIND_LINKS", "").split(",")),
        *_pip_setting("find-links").split(),
    ]
    wants_cpu_torch = any(
        pin.endswith("+cpu") or pin.startswith("torch>") for pin in environment.requirements
    )
    if not index and not links and wants_cpu_torch:
        links = [PYTORCH_CPU_WHEELS]
    sources = {"UV_DEFAULT_INDEX": index, "UV_FIND_LINKS": ",".join(links), "PIP_FIND_LINKS": " ".join(links)}
    return {name: value for name, value in sources.items() if value}


def _pip_setting(name: str) -> str:
    variable = f"PIP_{name.upper().replace('-', '_')}"
    return os.environ.get(variable) or output_of(
        sys.executable, "-m", "pip", "config", "get", f"global.{name}"
    )
