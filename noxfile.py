"""One isolated environment per framework. Plain `nox` runs the CPU sessions, then the parity report."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import nox
from nox.command import CommandFailed

sys.path.insert(0, str(Path(__file__).parent))  # nox does not put its own folder on the path
from nox_environments import PYTHON, Environment, install, output_of, repinned
from nox_results import mark_not_run, never_stale, results_folder

nox.needs_version = ">=2026.10.20"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.error_on_missing_interpreters = True
nox.options.reuse_venv = "yes"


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
TORCH_CPU = (f"torch=={TORCH}" if sys.platform == "darwin" else f"torch=={TORCH}+cpu",)
TORCH_CUDA = (f"torch=={TORCH},!={TORCH}+cpu",)
JAX_CPU = ("jax==0.10.2", "flax==0.12.8", "optax==0.2.9")
JAX_CUDA = (*JAX_CPU, "jax[cuda12]")
KERAS = "keras==3.16.0"
TRANSFORMERS = "transformers==5.27.1"
MLX = Environment(("mlx[cpu]==0.32.5",))
MEGENGINE = Environment(  # one wheel serves both devices
    ("megengine==1.13.0", "numpy<2", "setuptools<81"), python="3.10"
)
TORCHREC = Environment(
    (*TORCH_CPU, "pyre-extensions", "tensordict", "torchmetrics==1.0.3", "tqdm"),
    without_dependencies=("torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0"),  # TorchRec asks for the CUDA FBGEMM
)

TORCH_HAS_CUDA = "import torch; assert torch.version.cuda"
JAX_HAS_CUDA = "import importlib.metadata as m; assert 'cuda' in str(m.entry_points(group='jax_plugins'))"
MEGENGINE_HAS_CUDA = "import megengine; assert megengine.get_cuda_version() > 0"

TARGETS = (
    Target("torch", "cpu", Environment(TORCH_CPU), default=True, newest_python=">=3.11"),
    Target("jax", "cpu", Environment(JAX_CPU), default=True, newest_python="3.13"),
    Target("megengine", "cpu", MEGENGINE, default=True),
    Target("torchrec", "cpu", TORCHREC),
    Target("mlx", "cpu", MLX, newest_python=">=3.11"),
    # Keras imports SciPy on JAX, and JAX's newer releases no longer bring it.
    Target("keras_jax", "cpu", Environment((KERAS, JAX_CPU[0], "scipy")), newest_python="3.13"),
    Target("keras_torch", "cpu", Environment((KERAS, *TORCH_CPU)), newest_python=">=3.11"),
    Target("torch", "cuda", Environment(TORCH_CUDA), cuda_check=TORCH_HAS_CUDA),
    Target("jax", "cuda", Environment(JAX_CUDA), cuda_check=JAX_HAS_CUDA),
    Target("megengine", "cuda", MEGENGINE, cuda_check=MEGENGINE_HAS_CUDA),
)


@dataclass(frozen=True)
class TestGroup:
    """The tests that can share one environment."""

    marker: str
    backends: tuple[str, ...]  # each is also the name of its framework's module
    environment: Environment


MAIN_FRAMEWORKS = (*TORCH_CPU, *JAX_CPU, KERAS, *(() if MLX.why_unavailable else MLX.requirements))
MAIN_TESTS = TestGroup(
    "not (megengine or torchrec)",
    ("numpy", "torch", "jax"),
    Environment((*MAIN_FRAMEWORKS, TRANSFORMERS, "accelerate==1.16.0", "peft==0.22.0"), extras="[test]"),
)
MEGENGINE_TESTS = TestGroup("megengine", ("megengine",), replace(MEGENGINE, extras="[test]"))
TORCHREC_TESTS = TestGroup("torchrec", ("torchrec",), replace(TORCHREC, extras="[test]"))

BENCHMARKS = {"suite": (), "report": (), "compare": (), "weights": ("speed",)}  # with their arguments

# Pinned, so that a new release cannot fail unchanged code.
LINTERS = ("import-linter==2.18", "mypy==2.5.0", "ruff==0.17.8")


# Sessions


def add_session(name: str, target: Target, *default_arguments: str) -> None:
    # Without wheels it stays out of plain `nox`, and fails when it is asked for by name.
    default = target.default and not target.environment.why_unavailable

    @nox.session(name=name, default=default)
    def run_cases(session: nox.Session) -> None:
        """Run the cases on this backend and device; arguments after -- go to `conformance run`."""
        options, arguments = run_options(session, target.device, default_arguments)
        if options.device.partition(":")[0] != target.device:
            session.error(f"{session.name} runs on {target.device}, not on {options.device}")
        environment = repinned(session, target.environment, options.framework_version)
        folder = results_folder(options.out, target.backend, options.device, options.shard)
        unavailable = bool(environment.why_unavailable)
        with never_stale(folder, target.backend, options.device, unavailable=unavailable):
            if target.device == "cuda":
                require_gpu(session)
            install(session, environment)
            if target.device == "cuda":
                require_cuda_build(session, target)
            session.run("conformance", "run", target.backend, "--device", target.device, *arguments)


for row in TARGETS:
    add_session(f"{row.backend}_{row.device}", row)
    if row.newest_python:  # its results stay apart, so that `conformance diff` can compare the two
        newest = replace(row, environment=row.environment.unpinned(row.newest_python), default=False)
        add_session(f"{row.backend}_newest", newest, "--out", "results-newest")


@nox.session
def report(session: nox.Session) -> None:
    """Print the parity table of the results so far, and write them as a web page."""
    out = run_options(session)[0].out
    for target in TARGETS:
        reason = target.environment.why_unavailable
        folder = results_folder(out, target.backend, target.device)
        if target.default and reason and not folder.exists():
            mark_not_run(folder, target.backend, target.device, reason, unavailable=True)
    install(session, Environment())
    page = out / "report.html"
    session.run("conformance", "report", out, "--format", "html", "-o", page, success_codes=(0, 1, 3))
    session.log(f"The full report is {page}")
    session.run("conformance", "report", out)


@nox.session(default=False)
@nox.parametrize("group", [MAIN_TESTS, MEGENGINE_TESTS], ids=["main", "megengine"])
def tests(session: nox.Session, group: TestGroup) -> None:
    """Run the project's own tests; arguments after -- go to pytest."""
    install_test_group(session, group)
    pytest(session, f"{group.marker} and not full", *session.posargs, may_be_empty=bool(session.posargs))


@nox.session(default=False)
@nox.parametrize(
    "group", [MAIN_TESTS, MEGENGINE_TESTS, TORCHREC_TESTS], ids=["main", "megengine", "torchrec"]
)
def full(session: nox.Session, group: TestGroup) -> None:
    """Run the exhaustive checks: slow tests, every mode, fresh seeds, the audit and the references."""
    install_test_group(session, group)
    pytest(session, f"{group.marker} and full", may_be_empty=group is not MAIN_TESTS)
    for backend in group.backends:
        session.run("conformance", "run", backend, "--all", "--out", "build/full/modes")
        session.run("conformance", "run", backend, "--seeds", "50", "--out", "build/full/seeds")
    if group is MAIN_TESTS:
        session.run("conformance", "audit")
    session.run("conformance", "references", "check")


@nox.session(default=False)
@nox.parametrize(("version", "numpy"), [("3.10", "numpy==1.26.*"), ("3.13", "numpy")], ids=["3.10", "3.13"])
def core(session: nox.Session, version: str, numpy: str) -> None:
    """Run the tests that need no framework, on the oldest and the newest Python and NumPy."""
    install(session, Environment((numpy,), extras="[test]", python=version))
    pytest(
        session,
        f"{MAIN_TESTS.marker} and not full",
        "--ignore=tests/sessions",
        *session.posargs,
        may_be_empty=False,
    )


@nox.session(default=False)
def benchmarks(session: nox.Session) -> None:
    """Measure speed and memory, as ratios; names after -- choose among the scripts of benchmarks/."""
    install(session, Environment((*TORCH_CPU, *JAX_CPU), extras="[test]"))
    for name in session.posargs or BENCHMARKS:
        session.run(PYTHON, f"benchmarks/{name}.py", *BENCHMARKS.get(name, ()))


@nox.session(default=False)
def examples(session: nox.Session) -> None:
    """Check two ports from PyTorch to Flax, and mistakes in them; `-- --small` downloads no model."""
    install(session, Environment((*TORCH_CPU, *JAX_CPU, TRANSFORMERS)))
    check = (PYTHON, "examples/ports/check_ports.py")
    for records in ("plain", "reference", "pair"):
        session.run(*check, "correct", "--records", records, *session.posargs)
    session.run(*check, "mistakes", *session.posargs)


@nox.session(default=False)
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    # The frameworks are here for their types.
    install(session, Environment((*LINTERS, *MAIN_FRAMEWORKS, "nox"), extras="[pytest]"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run(PYTHON, ".ci/lint_imports.py")


# Tests


def install_test_group(session: nox.Session, group: TestGroup) -> None:
    if group.environment.why_unavailable:
        session.skip(group.environment.why_unavailable)
    install(session, group.environment)
    # A framework that does not load must fail the session, not leave its tests skipped.
    session.run(PYTHON, "-c", f"import {', '.join(group.backends)}", silent=True)


def pytest(session: nox.Session, marker: str, *args: str, may_be_empty: bool) -> None:
    no_tests_collected = 5
    try:
        session.run(
            "pytest", "-m", marker, "--numprocesses=logical", "--maxprocesses=8", "--dist=worksteal", *args
        )
    except CommandFailed as failure:
        if not (may_be_empty and failure.return_code == no_tests_collected):
            raise
        session.warn("No test was selected in this environment.")


# GPUs


def require_gpu(session: nox.Session) -> None:
    gpus = output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    if not gpus:
        session.error("no NVIDIA GPU (nvidia-smi is missing or lists none), so nothing was installed or run")
    session.log(f"GPU and driver: {gpus}")


def require_cuda_build(session: nox.Session, target: Target) -> None:
    try:
        session.run(PYTHON, "-c", target.cuda_check, silent=True)
    except CommandFailed:
        session.error(f"no CUDA build of {target.backend} is installed, and the CPU is no substitute")


# Arguments


def run_options(
    session: nox.Session, device: str = "cpu", defaults: Sequence[str] = ()
) -> tuple[argparse.Namespace, list[str]]:
    """What the arguments after -- say of versions and of where results go, and those to hand on."""
    parser = argparse.ArgumentParser(f"nox -s {session.name} --", add_help=False, allow_abbrev=False)
    parser.add_argument("--framework-version", action="append", default=[], metavar="[PACKAGE==]VERSION")
    arguments = [*defaults, *session.posargs]
    handed_on = parser.parse_known_args(arguments)[1]
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--device", default=device)
    parser.add_argument("--shard", default="1/1")
    return parser.parse_known_args(arguments)[0], handed_on
