"""Files from the first release, commit 488ee9d, still open and still mean the same.

Its code wrote everything in samples/, but for `ours.py` and `known-bugs.toml`, which a user writes. The
second is the example of its manual. Never write them anew. Its snapshot files are in tests/weights/samples.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import conformance
from conformance.cli import main

# The linear layer that the snapshot and the recording start from
WEIGHT, BIAS = np.arange(6, dtype=np.float32).reshape(2, 3), np.float32([1, -1])


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "samples"))


def command(*arguments, exits=0):
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == exits, done.output
    return done.stdout


def record_port(folder, lr):
    """The recorded step by hand: SGD at rate 0.5 on the mean square, with the norm clipped to 1."""
    params = {"kernel": WEIGHT.T.copy(), "offset": BIAS}
    batch = np.arange(12, dtype=np.float32).reshape(4, 3) / np.float32(7)
    output = batch @ params["kernel"] + params["offset"]
    grads = {"kernel": batch.T @ output / 4, "offset": output.sum(0) / 4}
    norm = np.sqrt(sum(np.square(grad).sum() for grad in grads.values()))
    with conformance.record(folder, params=params) as run:
        after = {name: params[name] - lr * grads[name] / norm for name in params}
        run.step(loss=np.square(output).mean(), grads=grads, params=after, batch=batch)
    return folder


def test_a_recording_judges_a_new_one():
    right = conformance.compare("recording", record_port("right", lr=0.5))
    assert (right.status, right.strength) == ("pass", "float64 reference")
    wrong = conformance.compare("recording", record_port("wrong", lr=0.25))
    assert (wrong.status, wrong.stage) == ("fail", "update")


def test_a_found_map_converts_weights():
    arrays = conformance.convert_weights("recording/weights-0.safetensors", "map.found.toml")
    assert {name: x.tolist() for name, x in arrays.items()} == {
        "kernel": WEIGHT.T.tolist(),
        "offset": [1, -1],
    }


def test_a_pickled_snapshot_loads():
    """A pickle names its class by the module's path, so the class has to be found there."""
    snapshot = pickle.loads(Path("snapshot.pickle").read_bytes())
    assert conformance.verify_synced({"fc.weight": WEIGHT}, snapshot).status == "pass"
    assert conformance.verify_synced({"fc.weight": WEIGHT + 1}, snapshot).status == "fail"


def test_references_still_belong_to_their_case():
    command("references", "check", "--cases", "ours.py")
    Path("ours.py").write_text(Path("ours.py").read_text("utf-8").replace("3e-4", "4e-4"), "utf-8")
    assert "outdated" in command("references", "check", "--cases", "ours.py", exits=1)


def test_results_are_reported():
    results = json.loads(command("report", "results", "--format", "json"))["results"]
    statuses = {result["case"]: result["status"] for result in results}
    assert statuses == {"sgd/mlp": "pass", "sgd/nesterov": "known", "lion/mlp": "unsupported"}


def test_a_run_takes_the_known_bugs_and_the_references():
    assert "1 pass" in command("run", "numpy", "--cases", "ours.py", "--known-bugs", "known-bugs.toml")
