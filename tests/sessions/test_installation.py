"""The project works away from its checkout, installed from a wheel or from a git URL."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from manual import blocks

INSTALLED_AS = {
    "conformance": "conformance",
    "adapters": "conformance/adapters",
    "references": "conformance/references",
}


def run(*command: str | Path, cwd: Path) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*args: str | Path, cwd: Path) -> str:
    return run(sys.executable, "-m", "uv", "--no-cache", *args, cwd=cwd)


def wheel(checkout: Path) -> str:
    """Built through the source distribution, so a file missing from either is missed."""
    uv("build", "--no-build-isolation", "--python", sys.executable, cwd=checkout)
    [built] = checkout.glob("dist/*.whl")
    return str(built)


def git_url(checkout: Path) -> str:
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "--message=test", cwd=checkout)
    return f"git+{checkout.as_uri()}"


def install_with_borrowed_dependencies(source: str, home: Path) -> Path:
    """A new environment's bin folder. It sees our packages, but not the hook of our editable install."""
    uv("venv", "--python", sys.executable, "env", cwd=home)
    [site_packages] = home.glob("env/lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    uv("pip", "install", "--python", "env", "--no-deps", "--no-build-isolation", source, cwd=home)
    return home / "env/bin"


def assert_passes(scripts: Path, backend: str, *selection: str, cwd: Path) -> None:
    run(scripts / "conformance", "run", backend, *selection, cwd=cwd)
    report = run(scripts / "conformance", "report", f"results/{backend}-cpu", "--format", "json", cwd=cwd)
    assert {result["status"] for result in json.loads(report)["results"]} - {"unsupported"} == {"pass"}


def test_the_wheel_holds_every_module_and_data_file(checkout: Path, source_files: list[Path]) -> None:
    expected = {
        "/".join([INSTALLED_AS[file.parts[0]], *file.parts[1:]])
        for file in source_files
        if file.parts[0] in INSTALLED_AS and file.suffix != ".md"
    }
    with zipfile.ZipFile(wheel(checkout)) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("package", [wheel, git_url])
def test_runs_outside_the_checkout(checkout: Path, tmp_path: Path, package) -> None:
    scripts = install_with_borrowed_dependencies(package(checkout), tmp_path)
    checkout.rename(tmp_path / "gone")

    where = "import conformance.adapters; print(conformance.adapters.__file__)"
    assert Path(run(scripts / "python", "-c", where, cwd=tmp_path).strip()).is_relative_to(tmp_path / "env")
    assert_passes(scripts, "numpy", "-k", "adamw/mlp", cwd=tmp_path)
    assert_passes(scripts, "torch", "-k", "adamw/mlp", cwd=tmp_path)


def test_a_new_backend_from_the_guide_and_from_new_adapter(checkout: Path, tmp_path: Path) -> None:
    scripts = install_with_borrowed_dependencies(built := wheel(checkout), tmp_path)
    checkout.rename(tmp_path / "gone")
    conformance, package = scripts / "conformance", tmp_path / "conformance-my-nets"

    (tmp_path / "tiny.py").write_text("".join(blocks("docs/tutorial-backend.md", "python")), "utf-8")
    assert "What would unlock the most cases for tiny" in run(conformance, "run", "tiny.py", cwd=tmp_path)
    run(conformance, "new-adapter", "my-nets", cwd=tmp_path)
    uv("pip", "install", "--python", "env", "--no-deps", "--no-build-isolation", package, cwd=tmp_path)
    run(conformance, "run", "my-nets", "-k", "linear/", cwd=tmp_path)

    assert run(conformance, "report", "results", cwd=tmp_path).split()[:5] == [
        "cases",
        "my-nets",
        "cpu",
        "tiny",
        "cpu",
    ]
    assert "1 passed" in run(scripts / "python", "-m", "pytest", cwd=package)
    assert "my-nets_cpu" in run(scripts / "python", "-m", "nox", "--list", cwd=package)
    noxfile = (package / "noxfile.py").read_text()
    assert str(tmp_path) not in noxfile
    assert f'"{os.path.relpath(built, package)}"' in noxfile


def test_a_plain_install_runs_from_inside_the_checkout(checkout: Path, tmp_path: Path) -> None:
    """There the folder conformance/, which holds no adapters, must not shadow the installed package."""
    scripts = install_with_borrowed_dependencies(str(checkout), tmp_path)
    assert_passes(scripts, "numpy", "-k", "adamw/mlp", cwd=checkout)


@pytest.mark.full
def test_the_declared_dependencies_are_enough(checkout: Path, tmp_path: Path) -> None:
    uv("venv", "--python", sys.executable, "env", cwd=tmp_path)
    uv("pip", "install", "--python", "env", wheel(checkout), cwd=tmp_path)
    assert_passes(tmp_path / "env/bin", "numpy", cwd=tmp_path)
