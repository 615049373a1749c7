"""After a kill or a full disk, a folder is the old recording, the new one, or refused."""

import errno
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import by_hand
import numpy as np
import pytest
from by_hand import start, train

from conformance import record
from conformance.errors import InputError
from conformance.steps.recording.stored import open_recording

pytestmark = pytest.mark.slow


def contents(recording):
    tensors = [(step.before | step.stored, step.after) for step in recording.steps]
    return [{name: x.load().tobytes() for name, x in each.items()} for step in tensors for each in step]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and resource limits")
@pytest.mark.parametrize("count", [20, pytest.param(500, marks=pytest.mark.full)])
@pytest.mark.parametrize("writer", ["record", "copy"])
@pytest.mark.parametrize("mishap", ["kill", "fill"])
def test_no_part_is_taken_for_the_whole(mishap, writer, count, tmp_path):
    train(train(tmp_path / "old", seed=2) / "float64", dtype=np.float64, seed=2, steps=1)
    train(train(tmp_path / "new", lr=0.02, steps=3) / "float64", dtype=np.float64, steps=1)
    old, new = (open_recording(tmp_path / name) for name in ("old", "new"))
    script = Path(__file__).with_name("interrupted.py")
    variables = {"PYTHONPATH": str(Path(by_hand.__file__).parent), "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, script, mishap, writer, tmp_path, str(count)], env=os.environ | variables, check=True
    )

    tally = Counter()
    for folder in (tmp_path / "trials").iterdir():
        if mishap == "fill":
            assert not list(folder.rglob(".*"))
        try:
            found = open_recording(folder)
        except InputError as error:
            tally[str(error).partition(": ")[2]] += 1
        else:
            whole = old if len(found.steps) == len(old.steps) else new
            assert contents(found) == contents(whole)
            # Recorded by hand, the float64 run is a second recording, which may not have begun.
            assert found.twin is None or contents(found.twin) == contents(whole.twin)
            assert found.twin or (writer, whole) == ("record", new)
            tally["whole"] += 1
        assert len(open_recording(train(folder, steps=1)).steps) == 1
        assert not list(folder.rglob(".*"))
    # Only a kill while the files are being swapped costs the old recording.
    assert tally.keys() - {"the recording did not finish; record it again"} == {"whole"}
    assert mishap == "kill" or len(tally) == 1


@pytest.mark.parametrize("lost", [0, 1])
def test_a_loop_that_trains_on_after_a_full_disk_leaves_no_recording(lost, ref, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def loop():
        with record(ref, params=start()) as run:
            for index in range(2):
                with monkeypatch.context() as patch, suppress(InputError):
                    if index == lost:
                        patch.setattr(Path, "replace", full)
                    run.step(loss=1.0, grads=start(), params=start())

    with pytest.raises(InputError, match=f"step {lost + 1} was lost"):
        loop()
    with pytest.raises(InputError, match="not a recording"):
        open_recording(ref)
