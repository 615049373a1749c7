"""The life of a process group: on one machine, and under torchrun."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from harness import conformance

from conformance.report.folders import read_runs

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("ss"), reason="needs Linux and its `ss`")]

UNRULY = Path(__file__).with_name("unruly_ranks.py")
CASES = ["sgd/mlp", "sgd/fresh", "sgd/decay", "sgd/momentum"]  # in the order in which they run
SELECTION = ["-k", " or ".join(CASES)]


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Reads what the ranks have noted so far."""
    folder = tmp_path / "notes"
    folder.mkdir()
    monkeypatch.setenv("UNRULY_NOTES", str(folder))
    return lambda: [json.loads(path.read_text()) for path in sorted(folder.iterdir())]


@pytest.fixture
def known_error(tmp_path):
    path = tmp_path / "bugs.toml"
    path.write_text(
        '[[bug]]\nname = "kernel"\nsummary = "lost"\nerror = "kernel not found"\nintermittent = true'
    )
    return ["--known-bugs", path]


def results(folder):
    (stored,) = read_runs([folder])
    return stored.results


def survivors(notes):
    return [note["worker"] for note in notes if Path(f"/proc/{note['worker']}").exists()]


def listening(notes):
    """The addresses on which the workers, their runners and their launchers listened."""
    return {
        line.split()[3].rpartition(":")[0]
        for note in notes
        for line in note["sockets"].splitlines()
        if any(f"pid={pid}," in line for pid in note["family"] if pid != os.getpid())
    }


def test_one_group_serves_until_a_rank_dies(tmp_path, monkeypatch, notes, known_error):
    monkeypatch.setenv("UNRULY", json.dumps({"sgd/fresh": "raise everywhere", "sgd/decay": "die"}))
    run = conformance("run", UNRULY, "--mode", "ddp", *SELECTION, *known_error, "--out", tmp_path)
    found = results(tmp_path)
    assert run.returncode == 1
    assert [result.status for result in found] == ["pass", "known", "error", "pass"]
    assert "rank 1: the worker died of SIGKILL" in found[2].message
    first, *others = (note["worker"] for note in notes() if note["rank"] == 1)
    assert [worker == first for worker in others] == [True, True, False]
    assert listening(notes()) == {"127.0.0.1"}
    assert not survivors(notes())


def test_a_rank_that_hangs_costs_one_error(tmp_path, monkeypatch, notes):
    monkeypatch.setenv("UNRULY", json.dumps({"sgd/mlp": "hang"}))
    run = conformance("run", UNRULY, "--mode", "ddp", "-k", "sgd/mlp", "--timeout", 3, "--out", tmp_path)
    (result,) = results(tmp_path)
    assert (run.returncode, result.status) == (1, "error")
    assert "timed out after 3 s" in result.message
    assert not survivors(notes())


def run_together(commands):
    """Starts each (command, environment), and returns their exit statuses and all that they printed."""
    with ExitStack() as stack:
        started = []
        for command, environment in commands:
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            started.append(stack.enter_context(process))
            stack.callback(process.terminate)
        printed = [process.communicate(timeout=600)[0] for process in started]
    return [process.returncode for process in started], "\n".join(printed)


def torchrun(folder, launchers, *arguments):
    """Two ranks in all. They meet in files, since torchrun's TCP store would listen on every interface."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/launchers"]
    layout = [f"--nnodes={launchers}", f"--nproc-per-node={2 // launchers}", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", *layout, *rendezvous, "-m", "conformance", "run", UNRULY]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CONFORMANCE_RENDEZVOUS": str(folder)}
    return run_together(
        ([*command, *arguments, "--out", folder / f"node{node}"], environment) for node in range(launchers)
    )


def test_under_torchrun_the_ranks_join_its_group_and_one_writes(tmp_path, monkeypatch, notes, known_error):
    monkeypatch.setenv("UNRULY", json.dumps({"sgd/fresh": "raise everywhere"}))
    statuses, printed = torchrun(tmp_path, 2, "--mode", "ddp", "--mode", "fsdp", *SELECTION, *known_error)
    assert statuses == [0, 0], printed
    assert [result.status for result in results(tmp_path)] == ["pass", "known", "pass", "pass"] * 2
    assert {finding.rank for result in results(tmp_path) for finding in result.stages.values()} == {0, 1}
    assert len({note["worker"] for note in notes()}) == 2
    assert listening(notes()) == {"127.0.0.1"}
    assert not survivors(notes())


@pytest.mark.full
@pytest.mark.parametrize("launchers", [2, 1])
def test_under_torchrun_a_dead_rank_ends_the_launch_but_not_its_results(
    launchers, tmp_path, monkeypatch, notes
):
    monkeypatch.setenv("UNRULY", json.dumps({"sgd/decay": "die"}))
    statuses, printed = torchrun(tmp_path, launchers, "--mode", "ddp", *SELECTION)
    assert statuses == [1] * launchers, printed
    assert "rank 1, sgd/decay, ddp: " in printed
    assert [result.status for result in results(tmp_path)] == ["pass", "pass", "error"]
    assert not survivors(notes())


def launched(rank, ranks):
    """What torchrun tells a process."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return {"TORCHELASTIC_RUN_ID": "test"} | {name: str(value) for name, value in place.items()}


@pytest.mark.full
def test_four_ranks_meet_in_the_launchers_tcp_store(tmp_path):
    """As on a cluster, but this test holds the store, so that it can keep it on loopback."""
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach())
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    modes = ["ddp", "zero", "fsdp", "tensor", "data_tensor"]
    command = ["-m", "conformance", "run", "torch", "--all", "-k", "adamw/mlp", "--out", tmp_path]
    statuses, printed = run_together((command, launched(rank, 4) | master) for rank in range(4))
    assert statuses == [0] * 4, printed
    assert {result.mode: result.status for result in results(tmp_path)} == dict.fromkeys(modes, "pass")
    assert store.num_keys() > 4


@pytest.mark.parametrize(
    ("arguments", "ranks", "cause"),
    [
        (["torch"], 2, "the mode eager is not distributed"),
        (["torch", "--mode", "data_tensor"], 2, "needs a multiple of 4 ranks, not 2"),
        (["torch", "--all"], 3, "name one with --mode"),
        (["numpy"], 2, "the numpy backend does not run under torchrun"),
    ],
)
def test_under_torchrun_a_run_that_does_not_fit_exits_2(arguments, ranks, cause, tmp_path):
    statuses, printed = run_together(
        [(["-m", "conformance", "run", *arguments, "--out", tmp_path], launched(0, ranks))]
    )
    assert statuses == [2]
    assert cause in printed
