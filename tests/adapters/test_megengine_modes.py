"""MegEngine's modes. No test starts dist.launcher, whose server listens on every interface."""

import multiprocessing
import subprocess
import sys

import pytest
from harness import check_here
from msgspec.structs import replace

from conformance.adapter import Adapter, InputError, Unsupported
from conformance.adapters.megengine import ADAPTER
from conformance.cases import catalogue
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs, plan
from conformance.runner.workers.execute import Job, execute
from conformance.spec.inputs import generate

pytestmark = pytest.mark.megengine


@pytest.fixture(autouse=True)
def megengine():
    return pytest.importorskip("megengine")


def run(mode, *names):
    with Engine("megengine") as engine:
        return list(engine.results(jobs([(catalogue()[name], mode) for name in names])))


def judged(adapter, case, mode):
    job = Job(case, generate(case), mode)
    ADAPTER.open_device("cpu")
    return Engine("megengine").verdict(job, execute(adapter, job, "cpu"), None)


@pytest.mark.parametrize("mode", ["trace", "trace_symbolic"])
def test_traced_steps_run_compiled(mode, sound_run):
    # In a worker of its own, or it could meet the bug retraced-attention.
    results = sound_run("megengine", "--mode", mode, "-k", "attention/causal-padded or schedule/step-adamw")
    assert [result.status for result in results] == ["pass", "pass"]
    assert all(result.evidence.startswith("compiled graphs of ") for result in results)


def test_a_single_step_leaves_a_trace_nothing_to_replay():
    with pytest.raises(Unsupported, match="first call only records"):
        ADAPTER.build(replace(catalogue()["sgd/mlp"], steps=1), "trace", "cpu")


def test_a_trace_that_compiles_nothing_is_inconclusive(megengine, monkeypatch):
    monkeypatch.setattr(megengine.jit.trace, "__call__", lambda self, *args: self.__wrapped__(*args))
    result = check_here("megengine", "sgd/mlp", "trace")
    assert (result.status, result.message) == ("inconclusive", "no compiled graph ran")


@pytest.mark.parametrize("mode", ["sublinear", "dtr"])
def test_recomputation_shows_in_the_graph(mode):
    result, small = run(mode, "model/convnet", "sgd/mlp")
    assert small.status == {"sublinear": "unsupported", "dtr": "pass"}[mode], small.message
    assert result.status == "pass", result.message
    assert result.evidence.endswith("of them were added to recompute values")


def test_an_idle_planner_is_inconclusive():
    # This process lacks the mode's environment.
    result = check_here("megengine", "sgd/mlp", "sublinear")
    assert result.status == "inconclusive"
    assert result.message.endswith("none of them were added to recompute values")


@pytest.mark.parametrize(
    ("mode", "bug", "stage"),
    [("trace", "traced-scaler", "gradient"), ("trace_symbolic", "symbolic-scaler", None)],
)
def test_a_general_case_finds_the_scaler_broken_under_trace(mode, bug, stage):
    (result,) = run(mode, "scaler/sgd/momentum")
    assert (result.status, result.stage) == ("known", stage)
    assert result.known_bugs[0].startswith(bug)


def test_two_processes_give_the_single_device_step():
    names = "accumulate/ignored-labels-sgd", "rmsprop/mlp", "resume/buffers", "scaler/sgd/clipped"
    results = run("data", *names)
    assert [result.status for result in results] == ["pass", "unsupported", "pass", "pass"]
    assert "between 2 local processes, over named pipes" in results[0].evidence


def test_launcher_is_opt_in_and_for_gpus():
    planned = plan(ADAPTER, "cuda", list(catalogue().values()), every_mode=True)
    assert {mode for _, mode in planned} == {mode.name for mode in ADAPTER.modes} - {"launcher"}
    with pytest.raises(InputError, match="needs cuda"):
        plan(ADAPTER, "cpu", [], ["launcher"])


@pytest.mark.parametrize(("device", "reason"), [("cuda", "needs 2 GPUs"), ("cuda:0", "cannot run on cuda:0")])
def test_launcher_refuses_a_single_gpu(megengine, monkeypatch, device, reason):
    monkeypatch.setattr(megengine, "get_device_count", lambda kind: 1)
    with pytest.raises(Unsupported, match=reason):
        ADAPTER.build(catalogue()["sgd/mlp"], "launcher", device)


# A stand-in for dist.launcher that starts its ranks in the same way, but no server.
LAUNCH = """
import multiprocessing, os

def stand_in(n_gpus, device_type):
    def launch(function):
        for rank in range(n_gpus):
            os.environ["RANK"] = str(rank)
            multiprocessing.Process(target=function).start()
    return lambda function: lambda: launch(function)

def child(connections):
    from conformance.adapters.megengine import launcher
    launcher.dist.launcher, launcher.dist.get_rank = stand_in, lambda: int(os.environ["RANK"])
    launcher.open_device = lambda device: os.environ.update(DEVICE=device)
    launcher.serve = lambda connection, strategy: connection.send(os.environ["DEVICE"])
    launcher._launch(connections)

if __name__ == "__main__":
    ours, theirs = zip(multiprocessing.Pipe(), multiprocessing.Pipe())
    multiprocessing.get_context("spawn").Process(target=child, args=(theirs,)).start()
    for connection in theirs:
        connection.close()
    print(*(connection.recv() for connection in ours))
"""


def test_a_spawned_process_can_launch_the_ranks(tmp_path):
    (script := tmp_path / "launch.py").write_text(LAUNCH, "utf-8")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, check=False)
    assert done.stdout.split() == ["cuda:0", "cuda:1"], done.stderr[-2000:]


# What the launcher's ranks run, with pipes in the place of NCCL.
RANK = """
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from conformance.adapters.megengine import device, pipes, remote

device.open_device("cpu")
pair = pipes.Pipes(Path(sys.argv[1]), int(sys.argv[2]))
remote.serve(Connection(int(sys.argv[3])), lambda: pipes.Piped(pair))
"""


def test_ranks_in_other_processes_are_driven_and_judged(tmp_path, request):
    from conformance.adapters.megengine.remote import RemoteTrainer

    connections, processes = [], []
    for rank in range(2):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-c", RANK, tmp_path, str(rank), str(theirs.fileno())]
            processes.append(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        request.addfinalizer(processes[-1].kill)
        connections.append(ours)
    adapter = Adapter(name="remote", build=lambda case, mode, device: RemoteTrainer(case, connections))

    with pytest.raises(Unsupported, match="no GRU"):
        judged(adapter, catalogue()["recurrent/gru"], "launcher")
    result = judged(adapter, catalogue()["resume/buffers"], "launcher")
    assert result.status == "pass", result.failures[:1]
    assert result.stages["update"].rank is not None

    processes[1].kill()
    processes[1].wait()
    with pytest.raises(RuntimeError, match="rank 1: its process ended"):
        judged(adapter, catalogue()["sgd/mlp"], "launcher")
    connections[0].close()
    assert processes[0].wait(timeout=60) == 0


@pytest.mark.full
@pytest.mark.parametrize("mode", ["trace", "trace_symbolic", "sublinear", "dtr", "data"])
def test_every_case_holds_in_the_mode(sound_run, mode):
    statuses = {result.case: result.status for result in sound_run("megengine", "--mode", mode)}
    assert statuses["model/mnistnet"] == "pass"
