"""Files that should open, written by the libraries that users write them with."""

import argparse
import json
import pickle
import shutil
import tracemalloc
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest

from conformance import verify_changed, verify_synced
from conformance.errors import InputError
from conformance.tensors.formats.safetensors_file import DTYPES, read_arrays, write_arrays, write_tensors
from conformance.tensors.tensor import LazyTensor
from conformance.weights.sources import open_weights


def described(arrays):
    return {name: (a.dtype.name, a.shape, a.astype(a.dtype.name).tobytes()) for name, a in arrays.items()}


def contents(source):
    return described({name: tensor.load() for name, tensor in open_weights(source, "").tensors.items()})


@pytest.fixture
def arrays(normal):
    return {
        "权重": normal(3, 4),
        "fortran": normal(3, 4).T,
        "fortran 3-d": normal(2, 3, 4).T,
        "strided": normal(9)[::2],
        "big-endian": normal(3).astype(">f4"),
        "scalar": normal(),
        "empty": np.zeros((0, 2), np.float16),
        "count": np.array(7),
        "flags": normal(5) > 0,
        "bf16": normal(5).astype(ml_dtypes.bfloat16),
    }


@pytest.fixture
def tensors(torch):
    base = torch.randn(4, 6)
    dtypes = [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.bool, torch.complex64]
    return {
        "权重": base,
        "tied": base,
        "transposed": base.T,
        "view": base[1:3, 2:5],
        "row": base[2],
        "expanded": torch.arange(3).expand(2, 3),
        "channels last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        **{str(dtype): (9 * torch.randn(5)).to(dtype) for dtype in dtypes},
    }


def through_lists(tensors):
    """The same values by a road that shares no code with the readers."""
    return described(
        {
            name: np.array(tensor.tolist(), str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)
            for name, tensor in tensors.items()
        }
    )


def test_safetensors_round_trip(arrays, tmp_path):
    arrays |= {code: np.array([1, 2, 4]).astype(np.float32).astype(dtype) for code, dtype in DTYPES.items()}
    write_arrays(tmp_path / "w", arrays, {"clé": "值"})
    loaded, metadata = read_arrays(tmp_path / "w")
    assert (described(loaded), metadata) == (described(arrays), {"clé": "值"})


def test_safetensors_agrees_with_the_library_both_ways(tensors, torch, tmp_path):
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    tensors |= {"e4m3": torch.randn(5).to(torch.float8_e4m3fn), "e5m2": torch.randn(5).to(torch.float8_e5m2)}
    save_file(tensors, tmp_path / "theirs.safetensors")
    assert contents(tmp_path / "theirs.safetensors") == through_lists(tensors)
    write_arrays(tmp_path / "ours", read_arrays(tmp_path / "theirs.safetensors")[0], {})
    assert through_lists(load_file(tmp_path / "ours")) == through_lists(tensors)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(saved, normal, tmp_path):
    def disk_full(start, stop):
        raise OSError(28, "No space left on device")

    path = saved("w.safetensors", {"w": normal(3)})
    old = path.read_bytes()
    with pytest.raises(InputError, match=r"w\.safetensors: cannot write: No space"):
        write_tensors(path, {"w": LazyTensor((3,), np.dtype("f4"), disk_full)}, {})
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], old)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save, arrays, tmp_path):
    save(tmp_path / "w.npz", title="not a tensor", **arrays)
    assert contents(tmp_path / "w.npz") == described(arrays)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle(protocol, arrays, tmp_path):
    arrays["permuted"] = np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2)
    checkpoint = {"state_dict": OrderedDict(arrays), "accuracy": np.float64(0.9), "seen": {1, 2}}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps(checkpoint, protocol))
    assert contents(tmp_path / "w.pkl") == described(arrays)


@pytest.mark.parametrize("suffix", [".pt", ".PTH", ".bin"])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])
def test_torch_save(suffix, zipped, tensors, torch, tmp_path):
    if zipped:
        tensors["fp8"] = torch.randn(3, 2).to(torch.float8_e4m3fn)[1:]
    path = tmp_path / f"w{suffix}"
    torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    assert contents(path) == contents(tensors) == through_lists(tensors)
    assert verify_synced(path, {name: tensor for name, tensor in tensors.items() if name != "tied"}).ok


def test_torch_tensors_under_plain_pickle(tensors, tmp_path):
    (tmp_path / "w.pkl").write_bytes(pickle.dumps(tensors))
    assert contents(tmp_path / "w.pkl") == through_lists(tensors)


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
def test_a_whole_training_checkpoint(key, torch, tmp_path):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint = {
        key: torch.nn.DataParallel(model).state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "best": torch.tensor(0.5),
        "numpy_rng": np.random.get_state(),
        "args": argparse.Namespace(out=tmp_path, device=torch.device("cpu"), dtype=torch.bfloat16),
        "version": torch.__version__,
    }
    torch.save(checkpoint, tmp_path / "last.pt")
    result = verify_synced(tmp_path / "last.pt", model)
    assert [(row.tensor, row.state) for row in result.rows] == [("weight", "ok"), ("bias", "ok")]
    assert [note.partition(": ")[2] for note in result.notes[::2]] == [
        "left out as training state: optimizer, scheduler, numpy_rng",
        "left out, as the other side has nothing of it: best",
    ]


def test_weights_beside_the_model_are_not_dropped(normal):
    tree = {"model": {"w": normal(2)}, "head": {"w": normal(2)}}
    assert list(contents(tree)) == ["model.w", "head.w"]


def test_folders(sharded, saved, normal, tmp_path):
    first, second = {"a": normal(2)}, {"b": normal(2)}
    folder = sharded("my model", first, second)
    index = folder / "model.safetensors.index.json"
    index.write_bytes(
        json.dumps(json.loads(index.read_text()), indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    )
    (folder / "._model-00001-of-00002.safetensors").write_bytes(b"litter")
    (folder / "training_args.bin").write_bytes(b"not read")
    assert contents(folder) == contents(index) == described(first | second)
    index.unlink()
    assert contents(folder) == described(first | second)

    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "model.safetensors").symlink_to(saved("blob", first))
    assert contents(tmp_path / "cache") == described(first)


def test_pytorch_shards(torch, tmp_path):
    tensors = {"a": torch.randn(2), "b": torch.randn(3)}
    for name, tensor in tensors.items():
        torch.save({name: tensor}, tmp_path / f"{name}.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "a.bin", "b": "b.bin"}}')
    assert contents(tmp_path) == through_lists(tensors)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_large_tensor_is_streamed(suffix, tmp_path):
    array = np.ones((8192, 4096), np.float32)
    paths = [tmp_path / f"{name}{suffix}" for name in "ab"]
    for path in paths:
        array += 1
        np.savez(path, w=array) if suffix == ".npz" else write_arrays(path, {"w": array}, {})
    copy = shutil.copy(paths[0], tmp_path / f"copy{suffix}")
    tracemalloc.start()
    results = verify_changed(*paths), verify_synced(paths[0], copy, previous=paths[1])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert all(results)
    assert peak < array.nbytes / 4


def test_conjugated_and_negated_views(torch, tmp_path):
    z = torch.randn(2, 3, dtype=torch.complex64)
    tensors = {"z": z, "conj": z.conj(), "adjoint": z.mH, "neg": z.clone().conj().imag}
    torch.save(tensors, tmp_path / "w.pt")
    resolved = {name: tensor.resolve_conj().resolve_neg() for name, tensor in tensors.items()}
    assert contents(tmp_path / "w.pt") == contents(tensors) == through_lists(resolved)


def test_an_archive_without_checksums(tensors, torch, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tensors, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert not any(info.CRC for info in zipfile.ZipFile(tmp_path / "w.pt").infolist())
    assert contents(tmp_path / "w.pt") == through_lists(tensors)


@pytest.mark.parametrize("rebuild", ["_rebuild_device_tensor_from_cpu_tensor", "_rebuild_xla_tensor"])
def test_tensors_saved_from_xla(rebuild, torch, tmp_path):
    values = torch.randn(3)

    class OnXla:
        def __reduce__(self):
            copy = values if "cpu" in rebuild else values.numpy()
            return getattr(torch._utils, rebuild), (copy, torch.bfloat16, "xla:0", False)

    torch.save({"w": OnXla()}, tmp_path / "w.pt")
    assert contents(tmp_path / "w.pt") == through_lists({"w": values.bfloat16()})


def test_ties_in_the_metadata_of_safetensors(normal, tmp_path):
    table = normal(3, 2)
    write_arrays(path := tmp_path / "w.safetensors", {"head": table}, {"tok": "head", "format": "pt"})
    assert verify_synced(path, {"tok": table, "head": table.copy()}).ok
    assert verify_synced(path, {"head": table}).ok
    assert not verify_synced(path, {"tok": -table, "head": table}).ok
