"""Each is refused in one line that names the file and the cause."""

import json
import os
import pickle
import re
import zipfile

import numpy as np
import pytest

from conformance import snapshot, verify_synced
from conformance.errors import InputError
from conformance.frameworks import trees
from conformance.tensors.formats import archives, pickle_limits, safetensors_file
from conformance.weights.sources import open_weights

KINDS = ["safetensors", "digests.safetensors", "npz", "compressed.npz", "pkl", "pt", "legacy.pt"]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 352824413\n"


@pytest.fixture
def refusal(command):
    def run(path):
        done = command("changed", path, path, "--json")
        (line,) = done.stderr.splitlines()
        assert (done.exit_code, done.stdout) == (2, "")
        assert line.startswith(f"error: {path}")
        return line.removeprefix(f"error: {path}")

    return run


@pytest.fixture
def written(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture(params=KINDS)
def good_file(request, tmp_path, normal):
    arrays = {"a": normal(3, 4), "b": normal(4, 2).T, "n": np.array(3)}
    path = tmp_path / f"w.{request.param}"
    if path.suffix == ".pt":
        torch = request.getfixturevalue("torch")
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        torch.save(tensors, path, _use_new_zipfile_serialization="legacy" not in path.name)
    elif path.suffix == ".npz":
        (np.savez_compressed if "compressed" in path.name else np.savez)(path, **arrays)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(arrays))
    else:
        snapshot(arrays, digest="digests" in path.name).save(path)
    return path


def test_truncated(good_file, refusal):
    data = good_file.read_bytes()
    for length in [*range(10, len(data), 37), len(data) - 1]:
        good_file.write_bytes(data[:length])
        assert "truncated" in refusal(good_file)


def safetensors(header, data=b"\0" * 8):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


LIES = {
    "takes 4,000,000,000,000": safetensors({"w": entry([10**6, 10**6])}),
    "truncated; the header lists 4,000": safetensors({"w": entry([1000], [0, 4000])}),
    "at byte 0, not 8": safetensors({"w": entry(), "overlap": entry()}),
    "stray bytes": safetensors({"w": entry()}, b"\0" * 12),
    "unsupported dtype 'F33'": safetensors({"w": entry(dtype="F33")}),
    "damaged header at 'w'": safetensors({"w": entry([-2])}),
    "length <= 32": safetensors({"w": entry([1] * 40 + [2])}),
    "damaged header": safetensors('{"w": ' + "[" * 100_000),
    "the limit is 100,000,000": (2**40).to_bytes(8, "little") + b"{}",
    "the header claims 999 bytes": (999).to_bytes(8, "little") + b"{}",
    "holds no tensors": safetensors({}, b""),
    "not a safetensors file": b"some text that is long enough",
}


@pytest.mark.parametrize("cause", LIES)
def test_lying_headers(cause, written, refusal):
    assert cause in refusal(written("w.safetensors", LIES[cause]))


@pytest.mark.parametrize("name", ["w.safetensors", "w.bin", "w.npz", "w.pkl", "w.safetensors.index.json"])
def test_stand_ins(name, written, refusal):
    assert "Git LFS pointer" in refusal(written(name, POINTER))
    assert "a web page" in refusal(written(name, b"<!DOCTYPE html><title>401</title>"))
    assert "the file is empty" in refusal(written(name, b""))


def test_folders(sharded, saved, normal, refusal, tmp_path):
    assert "no weights in this folder" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent.pt")
    folder = sharded("model", {"a": normal(2)}, {"b": normal(2)})
    shard = saved("model/model-00002-of-00002.safetensors", {"c": normal(2)})
    assert f"{shard.name}: lacks 'b'" in refusal(folder)
    saved(f"model/{shard.name}", {"a": normal(2), "b": normal(2)})
    assert "'a' is in both" in refusal(folder)
    shard.unlink()
    assert f"{shard.name}: this shard is missing" in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert f"{shard.name}: this shard is missing" in refusal(folder)


def test_a_missing_shard_is_noticed_in_upper_case(saved, normal, refusal):
    shard = saved("my model/MODEL-1-OF-2.SAFETENSORS", {"a": normal(2)})
    assert "MODEL-2-OF-2.SAFETENSORS: this shard is missing" in refusal(shard.parent)


def test_an_empty_path_is_not_the_current_folder(saved, normal, command, monkeypatch):
    monkeypatch.chdir(saved("model.safetensors", {"a": normal(2)}).parent)
    done = command("synced", "", "")
    assert (done.exit_code, done.stderr) == (2, "error: source: the path is empty\n")


def test_running_out_of_memory(written, refusal, monkeypatch):
    monkeypatch.setattr(json, "loads", lambda _: bytes(1 << 62))
    assert "out of memory" in refusal(written("w.index.json", b"{}"))


def test_a_folder_of_files_that_do_not_open(written, refusal, tmp_path):
    for name in ("epoch1.pt", "epoch2.pt"):
        written(name, b"\x80")
    assert "not read: epoch1.pt; not read: epoch2.pt" in refusal(tmp_path)


@pytest.mark.parametrize(
    "shard", ["../w.safetensors", "a/../../w.safetensors", "..\\w.safetensors", "C:w", None]
)
def test_an_index_cannot_leave_its_folder(shard, saved, normal, refusal, tmp_path):
    outside = saved("w.safetensors", {"a": normal(2)})
    (tmp_path / "model").mkdir()
    index = {"weight_map": {"a": shard or str(outside)}}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside the index's folder" in refusal(tmp_path / "model")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_pickle_never_runs_code(zipped, written, refusal, normal, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps({"w": (weights := normal(2)), "extra": MakesAFolder()})
    path = written("w.pt", data)
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("w/data.pkl", data)
    result = verify_synced({"w": weights}, path)
    assert result.ok
    assert re.search(r"left unread, and not run: extra \(\w+\.mkdir\)", result.summary())
    assert ".mkdir" in refusal(written("alone.pkl", pickle.dumps(MakesAFolder())))
    assert not (tmp_path / "ran").exists()


def test_object_arrays(written, refusal, tmp_path):
    objects = np.array([{}, []], object)
    assert "holds no tensors" in refusal(written("w.pkl", pickle.dumps({"w": objects})))
    np.savez(tmp_path / "w.npz", w=objects)
    assert "left unread, and not run: w (pickled objects)" in refusal(tmp_path / "w.npz")


def test_small_pickles_that_ask_for_much(written, refusal, monkeypatch):
    circle, laughs = [], []
    circle.append(circle)
    for _ in range(40):
        laughs = [laughs, laughs]
    assert "nested more than 100 deep" in refusal(written("w.pkl", pickle.dumps(circle)))
    assert "unfolds to more than" in refusal(written("w.pkl", pickle.dumps(laughs)))
    monkeypatch.setattr(pickle_limits, "MAX_OPERATIONS", 2000)
    assert "unfolds to more than" in refusal(written("w.pkl", b"\x80\x02" + b"N" * 2000 + b"."))
    monkeypatch.setattr(trees, "MAX_NODES", 1000)
    assert "more than 1,000 entries" in refusal(written("w.pkl", pickle.dumps([0] * 1001)))
    assert "memo index" in refusal(written("w.pkl", b"\x80\x02Nr\xff\xff\xff\x0f."))
    assert "damaged pickle" in refusal(written("w.pkl", b"\x80\x05\x96" + (2**40).to_bytes(8, "little")))


def test_limits(saved, refusal, monkeypatch, tmp_path):
    arrays = {name: np.zeros(1000) for name in "abc"}
    monkeypatch.setattr(safetensors_file, "MAX_TENSORS", 2)
    assert "3 tensors; the limit is 2" in refusal(saved("w.safetensors", arrays))
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 999)
    np.savez_compressed(tmp_path / "w.npz", **arrays)
    assert "the limit is 999" in refusal(tmp_path / "w.npz")


def test_a_tensor_that_expands_without_end(torch, refusal, tmp_path):
    torch.save({"w": torch.ones(1).expand(10**6, 10**6)}, tmp_path / "w.pt")
    assert "expands to [1000000, 1000000]" in refusal(tmp_path / "w.pt")


def test_a_file_cut_short_while_it_is_read(saved, normal):
    path = saved("w.safetensors", {"w": normal(900_000)})
    tensor = open_weights(path, "").tensors["w"]
    os.truncate(path, 1000)
    with pytest.raises(InputError, match=r"w\.safetensors: truncated"):
        tensor.load()


@pytest.mark.parametrize("kind", ["npz", "pt", "view.pt"])
def test_a_member_with_a_bad_checksum(kind, refusal, request, tmp_path):
    values, path = np.arange(50_000, dtype=np.float32), tmp_path / f"w.{kind}"
    if kind == "npz":
        np.savez(path, w=values)
    else:
        torch = request.getfixturevalue("torch")
        torch.save({"w": torch.from_numpy(values)[: 30_000 if "view" in kind else None]}, path)
    path.write_bytes(path.read_bytes().replace(values[20_000:20_002].tobytes(), bytes(8)))
    assert "has a bad CRC" in refusal(path)
