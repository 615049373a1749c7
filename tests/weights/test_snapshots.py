import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import conformance
from conformance import snapshot, verify_changed, verify_synced
from conformance.errors import InputError
from conformance.spec.safetensors_file import read_arrays, write_arrays

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize("digest", [False, True])
def test_a_snapshot_outlives_changes_in_place_pickling_and_saving(digest, normal, tmp_path):
    weights = {"w": normal(5), "scalar": normal()}
    taken = snapshot(weights, digest=digest)
    taken.save(tmp_path / "before")
    copies = [taken, pickle.loads(pickle.dumps(taken)), tmp_path / "before", snapshot(taken, digest=True)]
    assert all(verify_synced(weights, copy).ok for copy in copies)
    for array in weights.values():
        array += 1
    assert all(verify_changed(copy, weights).ok for copy in copies)


def test_digests_are_small(normal):
    weights = {"w": normal(1000, 1000)}
    assert len(pickle.dumps(snapshot(weights, digest=True))) < weights["w"].nbytes / 5000


@pytest.mark.parametrize(("sample", "size"), [("snapshot-1", 6), ("digests-1", 70_000)])
def test_format_1_keeps_opening(sample, size):
    values = np.arange(size, dtype=np.float32)
    assert verify_synced({"in": values}, SAMPLES / f"{sample}.safetensors").ok
    assert not verify_synced({"in": values + 1}, SAMPLES / f"{sample}.safetensors").ok


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format":1', '"format":2', "a snapshot of format 2"),
        ("70000", "7", "does not fit its shape"),
        ('"tied_to":"in"', '"tied_to":"x"', "tied to a tensor that is not there"),
        ('"in":', '"x":', "not the ones that it lists"),
    ],
)
def test_newer_and_damaged_snapshots_are_refused(old, new, cause, tmp_path):
    arrays, metadata = read_arrays(SAMPLES / "digests-1.safetensors")
    write_arrays(tmp_path / "s", arrays, {key: text.replace(old, new) for key, text in metadata.items()})
    with pytest.raises(InputError, match=cause):
        snapshot(tmp_path / "s")


def test_the_package_imports_nothing_until_used_and_then_no_framework():
    script = """
import sys, conformance
assert not {"numpy", "msgspec", "click"} & set(sys.modules)
conformance.snapshot(sys.argv[1])
assert all(callable(getattr(conformance, name)) for name in conformance.__all__)
assert not {"torch", "jax", "flax", "megengine"} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, SAMPLES / "snapshot-1.safetensors"], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert not hasattr(conformance, "verify_nothing")


@pytest.mark.parametrize("kind", ["snapshot", "digests"])
def test_early_snapshots_of_a_module_and_a_checkpoint_are_judged_rightly(kind, tmp_path):
    table, ones = np.arange(6, dtype=np.float32).reshape(3, 2), np.ones(2, np.float32)
    module = SAMPLES / f"{kind}-1-module.safetensors"  # a tied head, a frozen layer and a buffer
    old = {"wte.weight": table, "norm.weight": ones, "scale": ones}
    assert verify_synced(old, module).ok
    assert verify_changed(module, old | {"wte.weight": table + 1}).ok
    assert not verify_changed(module, old).ok
    assert not verify_changed(module, old | {"wte.weight": table + 1, "norm.weight": ones + 1}).ok

    checkpoint = SAMPLES / f"{kind}-1-checkpoint.safetensors"
    now = {"model": {"fc.weight": table}, "mean": ones, "opt": {"state": {}, "param_groups": []}}
    assert verify_synced(now, checkpoint).ok
    assert not verify_synced(now | {"mean": -ones}, checkpoint).ok
    assert verify_changed(checkpoint, now | {"model": {"fc.weight": -table}}).ok
    assert "left out as training state: optimizer" in verify_synced(now, checkpoint).summary()
