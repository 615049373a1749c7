"""Each declared bug has a script, adapters/BACKEND/bugs/NAME.py, which fails until the bug is fixed."""

import ast
import atexit
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import forking
import pytest

from conformance.runner.backends import installed_versions, load_adapter
from conformance.runner.known_bugs import read_declarations
from conformance.spec.declarations import Setting

ADAPTERS = Path(__file__).parents[2] / "adapters"
SCRIPTS = sorted(ADAPTERS.glob("*/bugs/*.py"))
TIMEOUT = 600

# By backend, what a script may import beside the standard library: its framework, and what that brings.
IMPORTS = {
    "jax": {"flax", "jax", "numpy", "optax"},
    "keras": {"jax", "keras"},
    "megengine": {"megengine", "numpy"},
    "mlx": {"mlx"},
    "torch": {"torch"},
    "torchrec": {"fbgemm_gpu", "torch", "torchrec"},
}
# Loading these costs more than their scripts do. They start no threads, so it is safe to fork afterwards.
PRELOADED = {"jax": "flax.linen, optax", "torch": "torch._dynamo, torch.distributed.tensor"}

# These may pass while their bug is due. A declaration's `intermittent` says less: that some cases miss it.
BY_CHANCE = {"channel-sums-race", "recomputed-attention", "retraced-attention"}
BY_MACHINE = {  # its instructions choose the kernel
    "batchnorm-ambiguous-layout",
    "bfloat16-sums-stall",
    "conv-of-padding-crashes",
    "float16-sums-stall",
    "groupnorm-one-pass-variance",
    "lstm-autocast-onednn",
}

# These show the wrong value that a whole step turns into the declared error.
AHEAD_OF_THE_ERROR = {"dtensor-conv-channels", "nhwc-callback", "nhwc-load"}

# What runs without the marker `full`. Keras and TorchRec take seconds to load, and MegEngine one.
QUICK = {
    "jax": "(?!split-|fp8-|.*-sums-stall)",
    "megengine": "lstm|lamb|plain|fp16|channel|.*-(attention|scaler|dropout)|nhwc-(step|load|callback)",
    "mlx": "",
    "torch": "(?!compiled-|inductor-)",
}

# A script's own `assert`, as opposed to one inside the framework.
OWN_ASSERT = r'shows_a_bug\.py", line \d+, in \S+\n +assert .*\n( +[~^]+\n)?AssertionError\n'


def is_quick(script):
    return (folder := script.parents[1].name) in QUICK and re.match(QUICK[folder], script.stem)


@cache
def declared(folder):
    return read_declarations(ADAPTERS / folder / "declarations.toml").bug


def entries(script):
    return [bug for bug in declared(script.parents[1].name) if bug.name == script.stem]


def runs(scripts):
    """Each script with each backend that has its bug."""
    for script in scripts:
        folder = script.parents[1].name
        backends = ["keras_jax", "keras_torch"] if folder == "keras" else [folder]
        marks = [getattr(pytest.mark, folder)] if folder in ("megengine", "torchrec") else []
        for backend in backends:
            if any(bug.backend in ("*", backend) for bug in entries(script)):
                yield pytest.param(script, backend, marks=marks, id=f"{backend}/{script.stem}")


def test_the_scripts_are_those_of_the_declared_bugs():
    folders = [file.parent.name for file in ADAPTERS.glob("*/declarations.toml")]
    bugs = {(folder, bug.name) for folder in folders for bug in declared(folder)}
    assert {(script.parents[1].name, script.stem) for script in SCRIPTS} == bugs


def test_a_script_needs_only_its_framework():
    for script in SCRIPTS:
        nodes = list(ast.walk(ast.parse(script.read_text("utf-8"))))
        modules = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
        modules += [
            "." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)
        ]
        packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
        assert packages <= IMPORTS[script.parents[1].name], script


@pytest.mark.parametrize(("script", "backend"), list(runs(filter(is_quick, SCRIPTS))))
def test_a_quick_script_fails_until_its_bug_is_fixed(script, backend, tmp_path):
    forks = backend in PRELOADED and sys.platform == "linux"
    check(script, backend, tmp_path, in_a_fork if forks else afresh)


@pytest.mark.full
@pytest.mark.parametrize(("script", "backend"), list(runs(SCRIPTS)))
def test_a_script_fails_until_its_bug_is_fixed(script, backend, tmp_path):
    check(script, backend, tmp_path, afresh)


def check(script, backend, folder, run):
    if not all(map(find_spec, backend.split("_"))):
        pytest.skip(f"{backend} is not installed")
    versions = installed_versions(load_adapter(backend))
    if script.stem == "float16-needs-f16c" and platform.machine() != "x86_64":
        pytest.skip("it names an instruction set of x86")
    if script.stem.startswith("float64-") and versions.get("keras", "").startswith("3.15."):
        pytest.skip("Keras 3.15 has no float64")
    bugs = [bug for bug in entries(script) if bug.is_of_backend(Setting(backend, "cpu", "", versions))]

    environment = readers_environment()
    if backend.startswith("keras_") and entries(script)[0].backend == "*":
        environment["KERAS_BACKEND"] = backend.removeprefix("keras_")
    ran = run(backend, Path(shutil.copy(script, folder / "shows_a_bug.py")), environment)

    output = ran.stdout + ran.stderr
    if not ran.returncode:
        assert re.search(r"(?s)got .*expected |expected .*got ", ran.stdout), output
        if bugs and not any(bug.is_due(versions) for bug in bugs):
            pytest.skip("it was seen on other versions, and this one may be declared as `fixed`")
        if bugs and script.stem in BY_CHANCE | BY_MACHINE:
            pytest.skip("it depends on the machine or on chance")
        assert not bugs, f"the bug is due, but did not show:\n{output}"
    else:
        assert bugs, f"the bug is declared as fixed:\n{output}"
        assert shows(bugs, ran), f"it failed for another reason, with status {ran.returncode}:\n{output}"
        assert not re.search(r"(?m)\bgot (.*) expected \1$", ran.stdout), f"a part of it is right:\n{output}"


def shows(bugs, ran):
    """Whether a script failed as its bug is declared to, and not, say, of a typing error."""
    died = f"the worker died of {signal.Signals(-ran.returncode).name}\n" if ran.returncode < 0 else ""
    message = died + ran.stdout + 2 * ran.stderr  # twice, since a worker puts an error before its traceback
    if any(bug.error and re.search(bug.error, message) for bug in bugs):
        return True
    gives_wrong_values = any(bug.fault or bug.tensors or bug.name in AHEAD_OF_THE_ERROR for bug in bugs)
    return gives_wrong_values and "expected" in ran.stdout and bool(re.search(OWN_ASSERT, ran.stderr))


def readers_environment():
    """Without what tests/conftest.py sets for XLA, and with a traceback for a crash."""
    kept = {name: value for name, value in os.environ.items() if name not in ("KERAS_BACKEND", "XLA_FLAGS")}
    return kept | {"JAX_PLATFORMS": "cpu", "PYTHONFAULTHANDLER": "1"}


def afresh(backend, script, environment):
    command = [sys.executable, script.name]
    return subprocess.run(
        command, cwd=script.parent, env=environment, capture_output=True, text=True, timeout=TIMEOUT
    )


def in_a_fork(backend, script, environment):
    server, outputs = fork_server(backend), [script.with_name("stdout"), script.with_name("stderr")]
    for output in outputs:
        output.touch()
    request = [[script.name], script.parent, environment, outputs]
    print(json.dumps(request, default=str), file=server.stdin, flush=True)
    status = int(server.stdout.readline())
    return subprocess.CompletedProcess(script, status, *(output.read_text("utf-8") for output in outputs))


@cache
def fork_server(backend):
    code = f"""if True:
        import gc, runpy, signal, sys, forking, {PRELOADED[backend]}
        gc.freeze()
        forking.become_a_command()
        signal.alarm({TIMEOUT})
        runpy.run_path(sys.argv[1], run_name="__main__")
    """
    server = subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(forking.__file__).parent,
        env=readers_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server
