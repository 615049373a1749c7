"""One isolated environment per framework. Plain `nox` runs the CPU sessions, then the parity report."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import nox
from nox.virtualenv import VirtualEnv

nox.needs_version = ">=2026.10.20"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = True
nox.options.reuse_venv = "yes"

PYTHON = "python" if os.name == "nt" else "python3"  # under --no-venv there may be no `python`
HOST = f"{platform.system()} {platform.machine()}"
LINUX = ("Linux x86_64", "Linux aarch64")
WHEELS = {  # The machines that have a wheel of the pinned release. Other packages install anywhere.
    "jax": (*LINUX, "Darwin arm64", "Windows AMD64"),
    "megengine": ("Linux x86_64", "Darwin x86_64"),
    "mlx": (*LINUX, "Darwin arm64"),
    "torch": (*LINUX, "Darwin arm64", "Windows AMD64"),
    "torchrec": LINUX,
}


@dataclass(frozen=True)
class Environment:
    """What a session installs beside this project."""

    requirements: tuple[str, ...] = ()
    without_dependencies: tuple[str, ...] = ()
    python: str = ">=3.11"
    newest: bool = False  # its pins are the least that will do, so it is built anew every time

    @property
    def pins(self) -> dict[str, str]:
        """By package. The framework comes first."""
        pins = (pin for pin in (*self.without_dependencies, *self.requirements) if "==" in pin)
        return {re.split(r"[\[=]", pin)[0]: pin for pin in pins}

    @property
    def no_wheel(self) -> str:
        """Why it cannot be built on this machine, if it cannot."""
        lacking = [pin for package, pin in self.pins.items() if HOST not in WHEELS.get(package, [HOST])]
        return f"{lacking[0]} has no wheel for {HOST}" if lacking else ""


@dataclass(frozen=True)
class Target:
    """A backend on a kind of device: the session BACKEND_DEVICE."""

    backend: str
    device: str
    environment: Environment
    default: bool = False  # plain `nox` runs it
    cuda_check: str = ""  # Python that fails unless the installed build has CUDA
    newest_python: str = ""  # with one, the session BACKEND_newest runs the latest releases on it


# A bare `torch==X` matches the CPU and the CUDA build alike, so say which one is meant.
TORCH = "2.13.0"
TORCH_CPU = f"torch=={TORCH}" if sys.platform == "darwin" else f"torch=={TORCH}+cpu"
TORCH_CUDA = f"torch=={TORCH},!={TORCH}+cpu"
JAX = ("jax==0.10.2", "flax==0.12.8", "optax==0.2.9")
KERAS = "keras==3.16.0"
TRANSFORMERS = "transformers==5.27.1"
MLX = Environment(("mlx[cpu]==0.32.5",))
MEGENGINE = Environment(("megengine==1.13.0", "numpy<2", "setuptools<81"), python="3.10")
TORCHREC = Environment(
    (TORCH_CPU, "pyre-extensions", "tensordict", "torchmetrics==1.0.3", "tqdm"),
    without_dependencies=("torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0"),  # TorchRec asks for the CUDA FBGEMM
)
FRAMEWORKS = (TORCH_CPU, *JAX, KERAS, *(() if MLX.no_wheel else MLX.requirements))
# ml_dtypes 0.7 takes a second to import, and the tests start hundreds of processes. Other sessions use it.
ML_DTYPES = "ml_dtypes==0.6.0"
ACCELERATE = "accelerate==1.16.0"
PEFT = "peft==0.22.0"
TRAINERS = (ACCELERATE, "lightning==2.6.6", PEFT)
TINYGRAD = "tinygrad==0.14.0"
TORCHAO = "torchao==0.18.0"  # PyTorch trains in fp8 through it
COMPONENTS = (TORCHAO, "lion-pytorch==0.2.5")
CHECKPOINTS = ("gguf==0.19.0", "omegaconf==2.4.0")  # Flax and Keras bring the other formats' libraries
MAIN = Environment((*FRAMEWORKS, TRANSFORMERS, *TRAINERS, *COMPONENTS, *CHECKPOINTS, ML_DTYPES, TINYGRAD))
LINTERS = ("import-linter==2.18", "mypy==2.5.0", "ruff==0.17.8")  # a new release must not fail unchanged code

JAX_HAS_CUDA = "import importlib.metadata as m; assert 'cuda' in str(m.entry_points(group='jax_plugins'))"
TARGETS = (
    Target("torch", "cpu", Environment((TORCH_CPU, TORCHAO)), default=True, newest_python=">=3.11"),
    Target("jax", "cpu", Environment(JAX), default=True, newest_python="3.13"),
    Target("megengine", "cpu", MEGENGINE, default=True),
    Target("torchrec", "cpu", TORCHREC),
    Target("transformers", "cpu", Environment((TRANSFORMERS, PEFT, TORCH_CPU))),
    Target("mlx", "cpu", MLX, newest_python=">=3.11"),
    # Keras imports SciPy on JAX, and JAX's newer releases no longer bring it.
    Target("keras_jax", "cpu", Environment((KERAS, JAX[0], "scipy")), newest_python="3.13"),
    Target("keras_torch", "cpu", Environment((KERAS, TORCH_CPU)), newest_python=">=3.11"),
    Target(
        "torch",
        "cuda",
        Environment((TORCH_CUDA, TORCHAO)),
        cuda_check="import torch; assert torch.version.cuda",
    ),
    Target("jax", "cuda", Environment((*JAX, "jax[cuda12]")), cuda_check=JAX_HAS_CUDA),
    Target("megengine", "cuda", MEGENGINE, cuda_check="import megengine as m; assert m.get_cuda_version()"),
)

# The tests that share an environment: their marker, their backends (each also a module) and the environment.
TEST_GROUPS = {
    "main": ("not (megengine or torchrec)", ("numpy", "torch", "jax", "transformers"), MAIN),
    "megengine": ("megengine", ("megengine",), MEGENGINE),
    "torchrec": ("torchrec", ("torchrec",), TORCHREC),
}
BENCHMARKS = {
    "suite": (),
    "large_case": (),
    "report": (),
    "compare": (),
    "pairing": (),
    "own_step": (),
    "jax_step": (),
    "weights": ("speed",),
}  # and arguments


# Sessions that run the cases


def add_session(name: str, target: Target, *default_arguments: str) -> None:
    # Without wheels it stays out of plain `nox`, and fails when it is asked for by name.
    @nox.session(name=name, default=target.default and not target.environment.no_wheel)
    def run_cases(session: nox.Session) -> None:
        """Run the cases on this backend and device; arguments after -- go to `conformance run`."""
        options, arguments = parse([*default_arguments, *session.posargs], target.device)
        if options.device.partition(":")[0] != target.device:
            session.error(f"{name} runs on {target.device}, not on {options.device}")
        environment = repinned(session, target.environment, options.framework_version)
        with never_stale(target, options):
            if target.device == "cuda" and not output_of("nvidia-smi", "--list-gpus"):
                session.error("no NVIDIA GPU (nvidia-smi is missing or lists none), so nothing was installed")
            install(session, environment)
            if target.cuda_check:
                try:
                    session.run(PYTHON, "-c", target.cuda_check, silent=True)
                except nox.command.CommandFailed:
                    session.error(f"no CUDA build of {target.backend} is installed")
            session.run("conformance", "run", target.backend, "--device", target.device, *arguments)


for row in TARGETS:
    add_session(f"{row.backend}_{row.device}", row)
    if row.newest_python:  # its results stay apart, so that `conformance diff` can compare the two
        newest = replace(row.environment, python=row.newest_python, newest=True)
        add_session(f"{row.backend}_newest", Target(row.backend, "cpu", newest), "--out", "results-newest")


@nox.session
def report(session: nox.Session) -> None:
    """Print the parity table of the results so far, and write them as a web page."""
    out = parse(session.posargs)[0].out
    for target in TARGETS:
        folder = out / f"{target.backend}-cpu"
        if target.default and target.environment.no_wheel and not folder.exists():
            mark_not_run(folder, target, "cpu", target.environment.no_wheel)
    install(session, Environment())
    page = out / "report.html"
    session.run("conformance", "report", out, "--format", "html", "-o", page, success_codes=(0, 1, 3))
    session.log(f"The full report is {page}")
    session.run("conformance", "report", out)


@nox.session(default=False)
def pack(session: nox.Session) -> None:
    """Pack the project for a GPU host without a network; `-- --help` says how to describe the host."""
    install(session, packers := Environment(("pip", "uv>=0.9.8")))
    session.run(PYTHON, "offline/pack.py", *session.posargs, env=wheel_sources(packers))


# Sessions that check the project


@nox.session(default=False)
@nox.parametrize("group", ["main", "megengine"], ids=["main", "megengine"])
def tests(session: nox.Session, group: str) -> None:
    """Run the project's own tests; arguments after -- go to pytest."""
    marker, _ = install_test_group(session, group)
    pytest(session, f"{marker} and not full", *session.posargs, may_be_empty=bool(session.posargs))


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Run the core's tests that are not marked slow, with PyTorch alone; arguments after -- go to pytest."""
    install(session, Environment((TORCH_CPU, ML_DTYPES)), "[test]")
    beyond_the_core = ("adapters", "public", "sessions", "tutorials", "upstream")
    ignored = (f"--ignore=tests/{folder}" for folder in beyond_the_core)
    pytest(session, "not (megengine or torchrec or full or slow)", *ignored, *session.posargs)


@nox.session(default=False)
@nox.parametrize("group", list(TEST_GROUPS), ids=list(TEST_GROUPS))
def full(session: nox.Session, group: str) -> None:
    """Run the exhaustive checks: slow tests, every mode, fresh seeds, the audit and the references."""
    marker, backends = install_test_group(session, group)
    session.env["XLA_FLAGS"] = os.getenv("XLA_FLAGS", "")  # or tests/conftest.py has XLA optimise less
    pytest(session, f"{marker} and full", may_be_empty=group != "main")
    for backend in backends:
        session.run("conformance", "run", backend, "--all", "--out", "build/full/modes")
        session.run("conformance", "run", backend, "--seeds", "50", "--out", "build/full/seeds")
    if group == "main":
        session.run("conformance", "audit")
    session.run("conformance", "references", "check")


@nox.session(default=False)
@nox.parametrize(("version", "numpy"), [("3.10", "numpy==1.26.*"), ("3.13", "numpy")], ids=["3.10", "3.13"])
def core(session: nox.Session, version: str, numpy: str) -> None:
    """Run the tests that need no framework, on the oldest and the newest Python and NumPy."""
    install(session, Environment((numpy,), python=version), "[test]")
    pytest(session, "not (megengine or torchrec or full)", "--ignore=tests/sessions", *session.posargs)


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """Measure speed and memory, as ratios; names after -- choose among the scripts of benchmarks/."""
    install(session, Environment((TORCH_CPU, *JAX, TRANSFORMERS, ACCELERATE)), "[test]")
    for name in session.posargs or BENCHMARKS:
        session.run(PYTHON, f"benchmarks/{name}.py", *BENCHMARKS.get(name, ()))


@nox.session(default=False)
def examples(session: nox.Session) -> None:
    """Check two ports from PyTorch to Flax, and mistakes in them; `-- --small` downloads no model."""
    install(session, Environment((TORCH_CPU, *JAX, TRANSFORMERS)))
    session.run(PYTHON, "examples/ports/check_ports.py", "all", *session.posargs)


@nox.session(default=False)
def components(session: nox.Session) -> None:
    """Run each file of examples/components; arguments after -- go to `conformance run`."""
    install(session, Environment((TORCH_CPU, *JAX, TRANSFORMERS, *COMPONENTS)))
    for file in sorted(Path("examples/components").glob("*.py")):
        known = ("--known-bugs", found) if (found := file.with_suffix(".toml")).exists() else ()
        session.run("conformance", "run", file, *known, "--out", "build/components", *session.posargs)


@nox.session(default=False)
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, Environment((*LINTERS, *FRAMEWORKS, "nox")), "[pytest]")  # mypy reads their types
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run(PYTHON, ".ci/lint_imports.py")


@nox.session(default=False)
def docs(session: nox.Session) -> None:
    """Build the manual and the API reference as a site, and fail on a broken link."""
    install(session, Environment(), "[docs]")
    session.run("mkdocs", "build", "--strict")


def install_test_group(session: nox.Session, group: str) -> tuple[str, tuple[str, ...]]:
    marker, backends, environment = TEST_GROUPS[group]
    if environment.no_wheel:
        session.skip(environment.no_wheel)
    install(session, environment, "[test]")
    # A framework that does not load must fail the session, not leave its tests skipped.
    session.run(PYTHON, "-c", f"import {', '.join(backends)}", silent=True)
    return marker, backends


def pytest(session: nox.Session, marker: str, *arguments: str, may_be_empty: bool = False) -> None:
    on_every_core = ("--numprocesses=logical", "--maxprocesses=8", "--dist=worksteal")
    statuses = (0, 5) if may_be_empty else (0,)  # 5 says that no test was selected
    session.run("pytest", "-m", marker, *on_every_core, *arguments, success_codes=statuses)


# Environments


def install(session: nox.Session, environment: Environment, extras: str = "") -> None:
    """Build the session's environment, unless it was built from these very requirements."""
    if session.venv_backend == "none":
        return
    if environment.no_wheel:
        session.error(environment.no_wheel)
    # uv compiles nothing as it installs, and importing a framework from source takes many seconds.
    session.env["PYTHONDONTWRITEBYTECODE"] = None

    python = str(session.python or environment.python)  # --force-python wins
    stamp = Path(session.virtualenv.location, "built-from.txt")
    wanted = f"{environment}{extras}\n{python}\n{Path.cwd()}\n{Path('pyproject.toml').read_text('utf-8')}"
    up_to_date = not environment.newest and stamp.exists() and stamp.read_text("utf-8") == wanted
    if up_to_date or session.run_install(PYTHON, "--version", silent=True, log=False) is None:  # --no-install
        return

    if prefix := output_of("pyenv", "prefix", python):  # nox sees only pyenv's active versions
        python = f"{prefix}/bin/python"
    # With `nox.session(python=...)`, a missing Python would stop the session before it marks its old results.
    VirtualEnv(session.virtualenv.location, python, venv_backend=session.venv_backend).create()
    requirements, sources = list(environment.requirements), wheel_sources(environment)
    if environment.newest:  # no requirement can say "any version, but +cpu"; only CUDA builds need Triton
        (no_cuda := stamp.with_name("no-cuda.txt")).write_text("triton<0\n", "utf-8")
        requirements = [pin.removesuffix("+cpu").replace("==", ">=") for pin in requirements]
        requirements += ["--constraint", str(no_cuda)]
    session.install(*requirements, "--editable", f".{extras}", env=sources)
    if environment.without_dependencies:
        session.install("--no-deps", *environment.without_dependencies, env=sources)
    stamp.write_text(wanted, "utf-8")


def repinned(session: nox.Session, environment: Environment, wishes: list[str]) -> Environment:
    """Each wish is PACKAGE==VERSION for a package that the environment pins, or the framework's version."""
    if wishes and session.venv_backend == "none":
        session.error("--no-venv installs nothing, so it cannot choose a version")
    pins, changed = environment.pins, {}
    for wish in wishes:
        package, _, version = wish.rpartition("==")
        pin = pins.get(package or next(iter(pins), ""))
        if not pin or not re.fullmatch(r"\d[\w.]*", version):
            session.error(f"--framework-version {wish}: write 1.2.3 or PACKAGE==1.2.3, for {', '.join(pins)}")
        changed[pin] = re.sub(r"(?<=[=!]=)\d[\w.]*", version, pin)  # a suffix such as +cpu stays
    return replace(
        environment,
        requirements=tuple(changed.get(pin, pin) for pin in environment.requirements),
        without_dependencies=tuple(changed.get(pin, pin) for pin in environment.without_dependencies),
    )


def wheel_sources(environment: Environment) -> dict[str, str]:
    """Variables that send uv where the user's pip looks; if that is only PyPI, add PyTorch's CPU wheels."""
    pip_config = (sys.executable, "-m", "pip", "config", "get")
    index = os.getenv("UV_DEFAULT_INDEX") or os.getenv("UV_INDEX_URL") or os.getenv("PIP_INDEX_URL")
    index = index or output_of(*pip_config, "global.index-url")
    links = (os.getenv("PIP_FIND_LINKS") or output_of(*pip_config, "global.find-links")).split()
    links += filter(None, os.getenv("UV_FIND_LINKS", "").split(","))
    if "torch" in environment.pins and not index and not links:
        links = ["https://download.pytorch.org/whl/cpu/torch/"]
    sources = {"UV_DEFAULT_INDEX": index, "UV_FIND_LINKS": ",".join(links), "PIP_FIND_LINKS": " ".join(links)}
    return {name: value for name, value in sources.items() if value}


def output_of(*command: str) -> str:
    """What a command printed, or nothing if it is missing or failed."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


# Results


def parse(arguments: list[str], device: str = "cpu") -> tuple[argparse.Namespace, list[str]]:
    """What the arguments after -- say of versions and of where results go, and those to hand on."""
    parser = argparse.ArgumentParser("nox --", add_help=False, allow_abbrev=False)
    parser.add_argument("--framework-version", action="append", default=[], metavar="[PACKAGE==]VERSION")
    handed_on = parser.parse_known_args(arguments)[1]
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--device", default=device)
    parser.add_argument("--shard", default="1/1")
    return parser.parse_known_args(arguments)[0], handed_on


@contextmanager
def never_stale(target: Target, options: argparse.Namespace) -> Iterator[None]:
    """If the block fails before a new run has begun, leave the reason beside the last run's results."""
    folder = options.out / f"{target.backend}-{options.device.replace(':', '')}"
    if options.shard != "1/1" and re.fullmatch(r"\d+/\d+", options.shard):
        folder /= f"shard-{options.shard.replace('/', '-of-')}"
    run = folder / "run.json"
    before = run.exists() and run.stat().st_mtime_ns
    try:
        yield
    except BaseException as failure:
        if before == (run.exists() and run.stat().st_mtime_ns):
            reason = "" if isinstance(failure, nox.command.CommandFailed) else str(failure)
            reason = reason or "its session stopped early; see the output of nox"
            mark_not_run(folder, target, options.device, reason)
        raise


def mark_not_run(folder: Path, target: Target, device: str, reason: str) -> None:
    run = {"format": 1, "backend": target.backend, "device": device, "not_run": reason}
    unavailable = bool(target.environment.no_wheel)  # the report holds that against nobody
    folder.mkdir(parents=True, exist_ok=True)
    name = "not-run.json" if (folder / "results.jsonl").exists() else "run.json"
    (folder / name).write_text(json.dumps(run | {"unavailable": unavailable}), "utf-8")
