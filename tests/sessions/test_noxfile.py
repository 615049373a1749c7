"""What the sessions install and call."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from harness import conformance
from manual import ROOT, commands

from .machine import APPLE_SILICON, INTEL_MAC, Call, Machine, real_uv

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-in programs are shell scripts")
not_on_macos = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CUDA build")


@pytest.fixture
def machine(tmp_path: Path) -> Machine:
    (checkout := tmp_path / "checkout").mkdir()
    for name in ("noxfile.py", "pyproject.toml"):  # installing is only recorded, so nothing else is read
        shutil.copy(ROOT / name, checkout)
    return Machine(checkout, tmp_path / "home")


def why_not_run(folder: Path) -> str:
    """Beside earlier results, which have to be as they were."""
    files = {file.name: file.read_text() for file in folder.glob("*.json*")}
    assert files.keys() in ({"run.json"}, {"not-run.json", "results.jsonl", "run.json"})
    return json.loads(files.get("not-run.json") or files["run.json"])["not_run"]


def status_beside_a_pass(results: Path) -> int:
    """Of the real `conformance report`, for which the sessions here have a stand-in."""
    conformance("run", "numpy", "-k", "sgd/mlp", "--out", results)
    return conformance("report", results).returncode


def add_target(machine: Machine, row: str) -> None:
    machine.edit("noxfile.py", "\nTARGETS = (", f"\nTARGETS = ({row},")


def resolve(install: Call, *options: str) -> str:
    """The pins that uv picks for a recorded install's framework, from metadata alone."""
    requirements = install.args[2 : install.args.index("--editable")]
    if "--constraint" in requirements:
        requirements, options = requirements[:-2], (*options, *requirements[-2:])
    sources = {name: value for name, value in install.env.items() if name == "UV_FIND_LINKS"}
    command = [real_uv(), "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate", *options]
    return subprocess.check_output(
        command, input="\n".join(requirements), env=os.environ | sources, text=True
    )


def offer_torch(machine: Machine, *versions: str, cuda_needs: str = "") -> None:
    """Point pip at a folder of empty torch wheels."""
    folder = machine.home / "wheels"
    folder.mkdir()
    machine.env["PIP_FIND_LINKS"] = str(folder)
    for name, version in [
        *(("torch", version) for version in versions),
        ("triton", "3.0"),
        ("torchao", "0.18.0"),
    ]:
        with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            if cuda_needs and name == "torch" and not version.endswith("+cpu"):
                metadata += f"Requires-Dist: {cuda_needs}\n"
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)


# Plain nox


def test_plain_nox_runs_three_backends_then_the_report_and_installs_once(machine: Machine) -> None:
    machine.succeeds()
    assert len(machine.calls("uv")) == 4
    machine.succeeds()

    assert len(machine.calls("uv")) == 4
    assert machine.commands("conformance") == 2 * [
        "run torch --device cpu",
        "run jax --device cpu",
        "run megengine --device cpu",
        "report results --format html -o results/report.html",
        "report results",
    ]


def test_a_failing_backend_keeps_its_new_results_and_the_rest_still_run(machine: Machine) -> None:
    folder = machine.old_results("results/torch-cpu")
    torch_fails = f'[ "$2" != torch ] || {{ echo new > "{folder}/run.json"; exit 1; }}'
    machine.program("conformance", f"{machine.recording('conformance')}\n{torch_fails}")

    machine.fails()

    assert [call.args[1] for call in machine.calls("conformance")] == [
        "torch",
        "jax",
        "megengine",
        "results",
        "results",
    ]
    assert (folder / "run.json").read_text() == "new\n"


@pytest.mark.parametrize("out", [["--out", "my results"], ["--out=my results"]])
def test_arguments_reach_the_run_and_only_out_reaches_the_report(machine: Machine, out: list[str]) -> None:
    machine.succeeds("--no-venv", "-s", "jax_cpu", "report", "--", "-k", "adamw and not mlp", *out)

    assert [call.args for call in machine.calls("conformance")] == [
        ["run", "jax", "--device", "cpu", "-k", "adamw and not mlp", *out],
        ["report", "my results", "--format", "html", "-o", "my results/report.html"],
        ["report", "my results"],
    ]


def test_without_a_wheel_plain_nox_reports_megengine_as_not_run(machine: Machine) -> None:
    machine.succeeds(host=APPLE_SILICON)

    assert [call.args[1] for call in machine.calls("conformance")] == ["torch", "jax", "results", "results"]
    assert "no wheel for Darwin arm64" in why_not_run(machine.checkout / "results/megengine-cpu")
    assert status_beside_a_pass(machine.checkout / "results") == 0


def test_on_an_intel_mac_plain_nox_runs_what_has_a_wheel(machine: Machine) -> None:
    machine.succeeds(host=INTEL_MAC)

    assert [call.args[1] for call in machine.calls("conformance")] == ["megengine", "results", "results"]
    for backend in ("torch", "jax"):
        assert "no wheel for Darwin x86_64" in why_not_run(machine.checkout / f"results/{backend}-cpu")
    assert status_beside_a_pass(machine.checkout / "results") == 0
    assert "jax==0.10.2 has no wheel" in machine.fails("-s", "keras_jax_cpu", host=INTEL_MAC)


def test_without_a_wheel_megengine_fails_when_asked_for_by_name(machine: Machine) -> None:
    assert "no wheel for Darwin arm64" in machine.fails("-s", "megengine_cpu", host=APPLE_SILICON)
    assert machine.calls("uv") == []
    assert status_beside_a_pass(machine.checkout / "results") == 0


# Stale results


def test_a_session_that_stopped_early_keeps_the_report_from_passing(machine: Machine) -> None:
    machine.program("conformance", "exit 2")
    machine.fails("-s", "jax_cpu")
    assert status_beside_a_pass(machine.checkout / "results") == 3


@pytest.mark.parametrize(
    ("program", "script"),
    [("uv", '[ "$1" != pip ] && exec "{uv}" "$@"'), ("conformance", "exit 2")],
    ids=["install fails", "run refuses to start"],
)
def test_an_early_failure_marks_old_results_and_keeps_them(
    machine: Machine, program: str, script: str
) -> None:
    folder = machine.old_results("elsewhere/jax-cpu")
    other = machine.old_results("elsewhere/torch-cpu")
    machine.program(program, script.format(uv=real_uv()))

    machine.fails("-s", "jax_cpu", "--", "--out", "elsewhere")

    assert "stopped early" in why_not_run(folder)
    assert (folder / "results.jsonl").read_text() == (folder / "run.json").read_text() == "{}"
    assert not (other / "not-run.json").exists()


def test_an_early_failure_marks_only_its_own_shard(machine: Machine) -> None:
    mine, other = (machine.old_results(f"results/jax-cpu/shard-{i}-of-2") for i in (1, 2))
    machine.program("conformance", "exit 2")

    machine.fails("--no-venv", "-s", "jax_cpu", "--", "--shard", "1/2")

    assert "stopped early" in why_not_run(mine)
    assert not (other / "not-run.json").exists()


def test_the_real_report_keeps_a_run_through_a_mistyped_selection(machine: Machine) -> None:
    (machine.home / "bin/conformance").unlink()
    add_target(machine, 'Target("numpy", "cpu", Environment())')
    sessions = ["--no-venv", "-s", "numpy_cpu", "report", "--", "-k"]
    folder = machine.checkout / "results/numpy-cpu"

    machine.succeeds(*sessions, "adamw/mlp")
    assert any("adamw/mlp" in file.read_text() for file in folder.glob("*.json*"))
    log = machine.fails(*sessions, "no-such-case")

    assert "1 pass; worst passing score" in log
    assert f"NOT RUN: {why_not_run(folder)}; OLDER: 1 result kept" in " ".join(log.split())
    log = machine.succeeds(*sessions, "sgd/mlp")
    assert ("2 pass" in log, "NOT RUN" in log) == (True, False)


def test_a_missing_interpreter_is_a_failure_and_marks_old_results(machine: Machine) -> None:
    folder = machine.old_results("results/megengine-cpu")
    machine.edit("noxfile.py", 'python="3.10"', 'python="3.99"')
    machine.fails("-s", "megengine_cpu")
    assert "3.99 not found" in why_not_run(folder)


# Installing


def test_a_new_backend_is_one_row(machine: Machine) -> None:
    add_target(machine, 'Target("other", "cpu", Environment(("base",), without_dependencies=("other==1",)))')

    machine.succeeds("-s", "other_cpu")

    assert machine.commands("uv") == ["pip install base --editable .", "pip install --no-deps other==1"]
    assert machine.commands("conformance") == ["run other --device cpu"]


@not_on_macos
@pytest.mark.parametrize(
    ("session", "version", "pins"),
    [
        ("mlx_cpu", "0.32.0", "mlx[cpu]==0.32.0"),
        ("torch_cpu", "2.12.1", "torch==2.12.1+cpu torchao==0.18.0"),
        ("jax_cpu", "optax==0.2.8", "jax==0.10.2 flax==0.12.8 optax==0.2.8"),
    ],
)
def test_a_session_takes_a_version(machine: Machine, session: str, version: str, pins: str) -> None:
    machine.succeeds("-s", session, "--", "--framework-version", version, "-k", "adamw")

    assert machine.commands("uv") == [f"pip install {pins} --editable ."]
    assert machine.calls("conformance")[0].args[2:] == ["--device", "cpu", "-k", "adamw"]


def test_a_newest_session_installs_anew_every_time_and_keeps_its_results_apart(machine: Machine) -> None:
    for _ in range(2):
        machine.succeeds("-s", "jax_newest", "--force-python", sys.executable)

    assert [call.args[2:5] for call in machine.calls("uv")] == 2 * [
        ["jax>=0.10.2", "flax>=0.12.8", "optax>=0.2.9"]
    ]
    assert machine.commands("conformance") == 2 * ["run jax --device cpu --out results-newest"]


@not_on_macos
def test_the_newest_torch_is_the_newest_cpu_build(machine: Machine) -> None:
    offer_torch(machine, "2.13.0+cpu", "2.14.0+cpu", "2.15.0", cuda_needs="triton")
    machine.succeeds("-s", "torch_newest")

    [install] = machine.calls("uv")
    assert resolve(install, "--no-index").split()[0] == "torch==2.14.0+cpu"


def test_a_mistyped_version_loses_no_results(machine: Machine) -> None:
    folder = machine.old_results("results/jax-cpu")
    assert "for jax, flax, optax" in machine.fails("-s", "jax_cpu", "--", "--framework-version", "optx==1")
    assert (folder / "results.jsonl").exists()


def test_changed_requirements_rebuild_the_environment(machine: Machine) -> None:
    machine.succeeds("-s", "jax_cpu")
    leftover = machine.checkout / ".nox/jax_cpu/leftover"
    leftover.touch()

    machine.edit("noxfile.py", '"flax==', '"flax>=')
    machine.succeeds("-s", "jax_cpu")
    machine.edit("pyproject.toml", '"rich>=', '"rich==')
    machine.succeeds("-s", "jax_cpu")

    assert ["flax>=" in command for command in machine.commands("uv")] == [False, True, True]
    assert not leftover.exists()


def test_no_install_neither_rebuilds_nor_counts_as_an_install(machine: Machine) -> None:
    machine.succeeds("-s", "jax_cpu")
    machine.edit("pyproject.toml", '"rich>=', '"rich==')

    machine.succeeds("-s", "jax_cpu", "--no-install")
    assert len(machine.calls("uv")) == 1
    machine.succeeds("-s", "jax_cpu")
    assert len(machine.calls("uv")) == 2


def test_a_failed_install_is_tried_again(machine: Machine) -> None:
    working = (machine.home / "bin/uv").read_text()
    machine.program("uv", f"{working}\nexit 1")
    machine.fails("-s", "jax_cpu")
    machine.program("uv", working)
    machine.succeeds("-s", "jax_cpu")
    assert len(machine.calls("uv")) == 2


@not_on_macos
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"UV_FIND_LINKS": "https://download.pytorch.org/whl/cpu/torch/"}),
        ({"PIP_FIND_LINKS": "/a /b"}, {"UV_FIND_LINKS": "/a,/b"}),
        ({"UV_FIND_LINKS": "/a"}, {"UV_FIND_LINKS": "/a"}),
        ({"PIP_INDEX_URL": "file:///mirror"}, {"UV_DEFAULT_INDEX": "file:///mirror"}),
    ],
)
def test_pytorchs_cpu_wheels_are_added_only_when_no_source_is_set(
    machine: Machine, settings, expected
) -> None:
    machine.env |= settings
    machine.succeeds("-s", "torch_cpu")

    [install] = machine.calls("uv")
    assert {
        name: install.env[name] for name in install.env.keys() & {"UV_FIND_LINKS", "UV_DEFAULT_INDEX"}
    } == expected


@not_on_macos
def test_each_torch_session_picks_its_own_build_when_both_are_on_offer(machine: Machine) -> None:
    offer_torch(machine, "2.13.0", "2.13.0+cpu")
    machine.add_gpu()
    machine.succeeds("-s", "torch_cpu", "torch_cuda", "--install-only")

    picked = [resolve(install, "--no-index").split()[0] for install in machine.calls("uv")]
    assert picked == ["torch==2.13.0+cpu", "torch==2.13.0"]


@not_on_macos
def test_the_cpu_session_never_settles_for_a_cuda_build(machine: Machine) -> None:
    offer_torch(machine, "2.13.0")
    machine.succeeds("-s", "torch_cpu")

    [install] = machine.calls("uv")
    with pytest.raises(subprocess.CalledProcessError):
        resolve(install, "--no-index")


# CUDA


def test_without_a_gpu_nothing_is_installed_or_run(machine: Machine) -> None:
    log = machine.fails("-s", "torch_cuda", "jax_cuda", "megengine_cuda")

    assert log.count("aborted: no NVIDIA GPU") >= 3
    assert machine.calls("uv") == machine.calls("conformance") == []
    assert "no NVIDIA GPU" in why_not_run(machine.checkout / "results/jax-cuda")


def test_a_numbered_gpu_has_results_of_its_own(machine: Machine) -> None:
    folder = machine.old_results("results/torch-cuda1")
    machine.fails("-s", "torch_cuda", "--", "--device", "cuda:1")
    assert "no NVIDIA GPU" in why_not_run(folder)


def test_a_cuda_session_refuses_the_cpu(machine: Machine) -> None:
    machine.add_gpu()
    assert "runs on cuda, not on cpu" in machine.fails("-s", "torch_cuda", "--", "--device", "cpu")
    assert machine.calls("conformance") == []


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_cpu_build_is_refused_after_installing(machine: Machine, backend: str) -> None:
    machine.add_gpu()
    machine.env["PYTHONPATH"] = sysconfig.get_path("purelib")  # the real CPU builds that these tests run on

    log = machine.fails("-s", f"{backend}_cuda", "--force-python", sys.executable)

    assert f"no CUDA build of {backend}" in log
    assert "AssertionError" in log
    assert len(machine.calls("uv")) == 1
    assert machine.calls("conformance") == []


def test_no_venv_runs_the_cuda_build_that_is_there_and_installs_nothing(machine: Machine) -> None:
    machine.add_gpu()
    (machine.home / "torch.py").write_text("class version: cuda = '13.0'")
    machine.env["PYTHONPATH"] = str(machine.home)

    machine.succeeds("--no-venv", "-s", "torch_cuda")

    assert machine.commands("conformance") == ["run torch --device cuda"]
    assert machine.calls("uv") == []


@pytest.mark.full
@not_on_macos
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_the_real_index_resolves_to_cuda_wheels(machine: Machine, backend: str) -> None:
    machine.add_gpu()
    machine.env["PIP_FIND_LINKS"] = os.environ.get("PIP_FIND_LINKS", "")
    machine.succeeds("-s", f"{backend}_cuda", "--install-only")

    [install] = machine.calls("uv")
    pins = resolve(install)
    assert "nvidia-cudnn-cu" in pins
    assert "+cpu" not in pins


# The project's own tests


def test_a_framework_that_does_not_load_fails_the_tests(machine: Machine) -> None:
    log = machine.fails("-s", "tests")

    assert "No module named 'numpy'" in log
    assert "No module named 'megengine'" in log
    assert machine.calls("pytest") == []


def test_only_a_selection_may_leave_an_environment_without_tests(machine: Machine) -> None:
    (machine.home / "megengine.py").touch()
    machine.env["PYTHONPATH"] = str(machine.home)
    machine.program("pytest", f"{machine.recording('pytest')}\nexit 5")

    machine.fails("--no-venv", "-s", "tests(megengine)")
    machine.succeeds("--no-venv", "-s", "tests(megengine)", "--", "-k", "oracle")

    selected = machine.calls("pytest")[1].args
    assert (selected[:2], selected[-2:]) == (["-m", "megengine and not full"], ["-k", "oracle"])


# The docs


@pytest.mark.parametrize("call", commands("nox"), ids=" ".join)
def test_a_command_in_the_docs_names_sessions_that_install(machine: Machine, call: tuple[str, ...]) -> None:
    machine.add_gpu()
    assert "success" in machine.succeeds("--install-only", *call[1:])
