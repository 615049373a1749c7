import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import conformance
from conformance import snapshot, verify_changed, verify_synced
from conformance.errors import InputError
from conformance.tensors.formats.safetensors_file import read_arrays, write_arrays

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


def test_saving_replaces_a_snapshot_and_no_other_file(normal, saved, tmp_path):
    weights = {"w": normal(5)}
    (tmp_path / "notes").write_text("mine")
    for path in (saved("model.safetensors", weights), tmp_path / "notes"):
        content = path.read_bytes()
        with pytest.raises(InputError, match="exists and is no snapshot"):
            snapshot(weights, digest=True).save(path)
        assert path.read_bytes() == content
    (tmp_path / "before").touch()
    snapshot({"w": normal(5)}).save(tmp_path / "before")
    snapshot(weights).save(tmp_path / "before")
    assert verify_synced(weights, tmp_path / "before").ok


def test_digests_are_small(normal):
    weights = {"w": normal(1000, 1000)}
    assert len(pickle.dumps(snapshot(weights, digest=True))) < weights["w"].nbytes / 5000


@pytest.mark.parametrize(("sample", "size"), [("snapshot-1", 6), ("digests-1", 70_000)])
def test_format_1_keeps_opening(sample, size):
    values = np.arange(size, dtype=np.float32)
    assert verify_synced({"in": values}, SAMPLES / f"{sample}.safetensors").ok
    assert not verify_synced({"in": values + 1}, SAMPLES / f"{sample}.safetensors").ok


def test_a_snapshot_that_the_first_release_pickled_keeps_opening():
    values = np.arange(6, dtype=np.float32)
    taken = pickle.loads((SAMPLES / "snapshot-1.pickle").read_bytes())
    assert verify_synced({"in": values}, taken).ok
    assert not verify_synced({"in": values + 1}, taken).ok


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


def test_what_an_early_snapshot_left_out_is_no_evidence():
    early = SAMPLES / "snapshot-1-left-out.safetensors"  # of `checkpoint(1)`

    def checkpoint(value):
        return {
            key: {"fc.weight": np.full((2, 2), value, np.float32)} for key in ("model", "ema", "metric_fc")
        }

    for before in (early, snapshot(early, digest=True)):
        for result in [
            verify_changed(before, checkpoint(2)),
            verify_synced(checkpoint(2), checkpoint(2), previous=before),
            verify_synced(checkpoint(1), before),
        ]:
            unknown = {row.tensor for row in result.rows if row.state == "no evidence"}
            assert (result.status, unknown) == ("pass", {"ema.fc.weight", "metric_fc.fc.weight"})
        assert not verify_changed(before, checkpoint(2) | {"model": checkpoint(1)["model"]}).ok
        for key in ("ema", "metric_fc"):
            spoilt = checkpoint(2) | {key: checkpoint(np.nan)[key]}
            assert verify_changed(before, spoilt).diagnosis == (f"non-finite: {key}.fc.weight",)
        with pytest.raises(InputError, match="the snapshot left out 'ema'"):
            verify_changed(before, checkpoint(2), select="ema")


def test_an_early_snapshot_that_kept_the_models_key_is_a_previous():
    def checkpoint():
        return {"model": {"fc.weight": np.ones((3, 2), np.float32)}, "mean": np.ones(2, np.float32)}

    result = verify_synced(checkpoint(), checkpoint(), previous=SAMPLES / "digests-1-checkpoint.safetensors")
    assert [row.state for row in result.rows] == ["ok", "no evidence"]


def test_sown_values_in_an_early_snapshot_are_not_missing():
    nnx = pytest.importorskip("flax.nnx")

    class Net(nnx.Module):
        def __init__(self, value):
            self.w = nnx.Param(np.full(2, value, np.float32))
            self.seen = nnx.Intermediate((np.ones(3, np.float32),))

    early = SAMPLES / "snapshot-1-sown.safetensors"  # of `Net(1)`
    verify_changed(early, Net(2)).assert_ok()
    verify_changed(early, snapshot(Net(2))).assert_ok()
    verify_synced(early, Net(1)).assert_ok()
    assert not verify_changed(early, Net(1)).ok


@pytest.mark.parametrize(
    ("package", "model"),
    [("numpy", "{'w': numpy.ones(2)}"), ("torch", "torch.nn.Linear(2, 2)"), ("jax", "[jax.numpy.ones(2)]")],
)
def test_the_objects_of_one_framework_import_no_other(package, model):
    pytest.importorskip(package)
    script = f"""
import sys, conformance, {package}
conformance.snapshot({model})
conformance.verify_resume(build=lambda: {model}, step=print, save=print, load=print)
loaded = set(sys.modules) & set("flax jax keras megengine peft torch transformers".split())
assert loaded <= set(["{package}"]), loaded
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
