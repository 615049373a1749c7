"""The pack for an offline host: which wheels it uses there, and how its calls cut, resume and report."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from harness import conformance
from manual import ROOT

if sys.platform != "linux":
    pytest.skip("the host runs Linux", allow_module_level=True)

# The folder is not installed, and the checkout must stay off the path.
sys.modules["offline"] = importlib.util.module_from_spec(
    importlib.util.spec_from_file_location("offline", ROOT / "offline/__init__.py")
)
call, host, main, pack, packages, pieces = (
    importlib.import_module(f"offline.{name}")
    for name in ("call", "host", "main", "pack", "packages", "pieces")
)
PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"
PLATFORM = f"manylinux_2_28_{os.uname().machine}"


# Wheels


def wheel(folder: Path, name: str, *requires: str) -> None:
    folder.mkdir(exist_ok=True)
    lines = [f"Name: {name.replace('_', '-')}", "Version: 9", *(f"Requires-Dist: {x}" for x in requires)]
    with ZipFile(folder / f"{name}-9-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}-9.dist-info/METADATA", "\n".join(lines))


@pytest.mark.parametrize(
    ("has", "taken"),
    [
        ({}, {"rich", "pygments", "flax", "etils", "zipp"}),
        ({"rich": "13.1", "flax": "0.12.8"}, set()),
        ({"rich": "12.0", "pygments": "2", "flax": "0.12.8"}, {"rich"}),
        ({"rich": "14.0.dev1", "flax": "0.10", "etils": "1"}, {"flax"}),
        ({"rich": "13", "flax": "0.12.8", "train-conformance": "99", "numpy": "1.0"}, set()),
    ],
)
def test_a_wheel_is_used_only_where_the_host_has_nothing_that_fits(has, taken, tmp_path, monkeypatch):
    wheel(tmp_path, "train_conformance", "Rich>=13", "numpy>=1.26", "tomli; python_version < '3'")
    wheel(tmp_path, "rich", "pygments", "tomli; extra == 'more'")
    wheel(tmp_path, "flax", "jax", "etils[paths]", "rich")
    wheel(tmp_path, "etils", "zipp; extra == 'paths'")
    for name in ("pygments", "tomli", "zipp"):
        wheel(tmp_path, name)
    monkeypatch.setattr(packages, "installed", lambda name: has.get(name.lower(), ""))
    chosen = packages.lacking(tmp_path, ["train-conformance", "jax>=0.9", "flax>=0.12.6"])
    assert {file.name.partition("-")[0] for file in chosen} == {"train_conformance", *taken}


@pytest.mark.parametrize(
    ("python", "arguments", "said"),
    [
        ("3.99", [], f"this is Python {PYTHON} on Linux"),
        (PYTHON, ["--shard=1/2"], "leave out --shard"),
        (PYTHON, ["--minutes", "nan"], "must be above 0"),
        (PYTHON, ["--out", "wheels"], "holds other files"),
        (PYTHON, ["--out", "notes"], "notes.zip is damaged or not of this command"),
    ],
)
def test_the_pack_refuses(python, arguments, said, tmp_path):
    wheel(tmp_path / "wheels", "train_conformance")
    (tmp_path / "notes.zip").write_text("mine")
    pack.write_pack(tmp_path / "wheels", python, PLATFORM, (), tmp_path / "x.pyz")
    done = subprocess.run([sys.executable, "x.pyz", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("gpus", "device", "jobs"),
    [
        ("Default, 81000", "cuda", 8),
        ("Default, 81000\nDefault, 15000", "cuda:1", 2),
        ("Default, 900", "cuda", 1),
        ("Exclusive_Process, 81000", "cuda", 1),
        ("Default, [N/A]", "cuda", 8),
        ("Default, 900", "cpu", 8),
    ],
)
def test_pieces_at_once_on_16_cores(gpus, device, jobs, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 16)
    monkeypatch.setattr(host, "nvidia_smi", lambda *_: gpus)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(available=120 * 2**30))
    assert host.pieces_at_once(device) == jobs


# Calls


@pytest.fixture(scope="module")
def one_result(tmp_path_factory) -> Path:
    out = tmp_path_factory.mktemp("real")
    assert conformance("run", "numpy", "-k", "sgd/mlp", "--out", out).returncode == 0
    return out / "numpy-cpu"


class Host:
    """Each run has two pieces. The deadline comes when a piece hangs, so no test waits for a clock."""

    def __init__(self, place: Path, result: Path, monkeypatch, capsys) -> None:
        self.folder, self.site, self.capsys = place / "out", shutil.copytree(result, place / "site"), capsys
        shutil.copy(Path(__file__).with_name("piece_stand_in.py"), self.site / "__main__.py")
        clock = SimpleNamespace(monotonic=lambda: (self.site / "hanging").exists(), sleep=time.sleep)
        monkeypatch.setattr(pieces, "time", clock)
        monkeypatch.setattr(call, "size", lambda *_: 4)
        monkeypatch.setattr(call, "PIECE", {"torch": 2, "jax": 2})
        monkeypatch.setattr(call, "code_in", lambda _: "code")
        monkeypatch.setattr(call, "REPORT_SECONDS", 600)
        monkeypatch.setattr(host, "description", lambda _: "a host")

    def call(
        self, script: dict[str, str], *arguments: str, jobs: int = 1, minutes: float = 9
    ) -> tuple[int, list[str], str]:
        """The exit status, the pieces that were started, and what was printed."""
        (self.site / "script.json").write_text(json.dumps(script))
        (self.site / "started").write_text("")
        (self.site / "hanging").unlink(missing_ok=True)
        main.prepare(self.folder).mkdir(parents=True, exist_ok=True)
        options = argparse.Namespace(device="cpu", jobs=jobs, minutes=minutes)
        status = call.call(self.folder, self.site, options, list(arguments), deadline=1)
        return status, (self.site / "started").read_text().splitlines(), self.capsys.readouterr().out

    def archived(self, name: str) -> str:
        with ZipFile(f"{self.folder}.zip") as archive:
            return archive.read(name).decode()


@pytest.fixture
def rented(tmp_path, one_result, monkeypatch, capsys) -> Host:
    return Host(tmp_path, one_result, monkeypatch, capsys)


def test_a_cut_piece_is_kept_and_then_redone_on_a_host_that_was_wiped(rented):
    status, started, said = rented.call({"jax 2/2": "hang"})
    assert (status, started) == (3, ["torch 1/2", "jax 1/2", "torch 2/2", "jax 2/2"])
    assert said.endswith("CALL AGAIN: 5 of 8 pieces are left.\n")
    assert "INTERRUPTED after 3 of 4" in rented.archived("report.txt")
    assert rented.archived("report.txt").count("NOT RUN: its turn has not come") == 2

    shutil.rmtree(rented.folder)
    with pytest.raises(packages.Refusal, match="was begun with --device cpu; go on with that"):
        rented.call({}, "-k", "sgd")
    status, started, said = rented.call({}, jobs=3)
    assert sorted(started) == [
        "jax --all 1/2",
        "jax --all 2/2",
        "jax 2/2",
        "torch --all 1/2",
        "torch --all 2/2",
    ]
    assert (status, said.splitlines()[-1]) == (0, "FINISHED: every piece has run.")
    assert rented.archived("report.txt").count(": 4 pass") == 4
    assert "jax 2/2: cut short" in rented.archived("logs/calls.log")
    assert "<html" in rented.archived("report.html")
    assert rented.archived("host.txt") == "a host"


def test_a_piece_that_outlasts_a_whole_call_is_split_until_it_is_one_case(rented, monkeypatch):
    monkeypatch.setattr(call, "report", lambda *_, **__: 3)
    script = {"torch": "refuse", "jax": "hang"}
    assert rented.call(script, minutes=1)[1][-1] == "jax 1/2"
    _, started, said = rented.call(script)  # more time might have been enough
    assert (started[-1], said.splitlines()[-1][:10]) == ("jax 1/2", "CALL AGAIN")
    status, started, said = rented.call(script)
    assert (status, started[-1], said.splitlines()[-1][:7]) == (2, "jax 1/4", "STOPPED")
    assert "jax: not even one case fits in a call" in said


def test_a_missing_device_is_no_pass_and_does_not_stop_the_other_framework(rented):
    status, started, said = rented.call({"torch": "refuse"})
    assert (status, [name for name in started if "torch" in name]) == (2, ["torch 1/2", "torch --all 1/2"])
    assert said.splitlines()[-1].startswith("STOPPED")
    assert rented.archived("report.txt").count("NOT RUN: torch finds no such device") == 2
    assert rented.archived("report.txt").count(": 4 pass") == 2


def test_a_piece_that_fails_is_done_and_one_that_crashes_is_not(rented):
    status, started, said = rented.call({"torch 2/2": "fail", "jax 1/2": "crash"})
    assert (status, len(started)) == (1, 8)
    assert "jax: stopped with exit status 1; see logs/jax-default-1-of-2.log" in said
    assert said.splitlines()[-1].startswith("STOPPED")
    assert rented.call({})[:2] == (1, ["jax 1/2"])


def test_without_a_report_nothing_passes(tmp_path, monkeypatch):
    (tmp_path / "logs").mkdir()
    (tmp_path / "report.txt").write_text("of the last call")
    monkeypatch.setattr(call, "REPORT_SECONDS", 0)
    assert call.report(tmp_path, [sys.executable, "-c", "import time; time.sleep(600)"], strict=False) == 3
    assert not (tmp_path / "report.txt").exists()


def test_pieces_are_counted_from_the_real_plan(tmp_path):
    default, every = (pieces.Run("jax", "cpu", every_mode, tmp_path) for every_mode in (False, True))
    two = ["-k", "sgd/mlp or lion/mlp"]
    assert call.size(default, two) == 2 < call.size(every, two)
    assert call.size(default, [*two, "--seeds", "3"]) == 6


@pytest.mark.full
def test_a_real_pack_on_a_python_that_has_only_jax(checkout, tmp_path):
    def run(*command, cwd=tmp_path):
        return subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)

    def files():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "env").rglob("*")}

    jax, numpy = (packages.installed(name) or pytest.skip(f"needs {name}") for name in ("jax", "numpy"))
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "env")
    run(sys.executable, "-m", "uv", "pip", "install", "--python", "env", f"jax=={jax}", f"numpy=={numpy}")
    described = ["--python", PYTHON, "--platform", PLATFORM, "--jax", jax, "--numpy", numpy]
    packed = run(sys.executable, checkout / "offline/pack.py", *described, "-o", "x.pyz")
    assert packed.returncode == 0, packed.stderr
    with ZipFile(tmp_path / "x.pyz") as archive:
        names = {Path(name).name.partition("-")[0] for name in archive.namelist() if name.endswith(".whl")}
    assert {"flax", "msgspec"} <= names
    assert names.isdisjoint({"jax", "jaxlib", "numpy", "scipy", "torch"})

    before = files()
    # From a checkout, whose conformance/ must not be taken for the package.
    arguments = ["--device", "cpu", "--out", tmp_path / "out", "-k", "sgd/mlp", "--minutes", "60"]
    done = run(tmp_path / "env/bin/python", tmp_path / "x.pyz", *arguments, cwd=checkout)
    assert done.returncode == 2, done.stdout + done.stderr
    assert "NOT RUN: the torch backend needs torch, which is not installed" in done.stdout
    assert files() == before

    shutil.unpack_archive(tmp_path / "out.zip", tmp_path / "home")
    report = json.loads(conformance("report", tmp_path / "home", "--format", "json").stdout)
    assert len({result["mode"] for result in report["results"] if result["status"] == "pass"}) > 5
