"""Checkpoints as their makers write them. Each has a twin that trained on, and one that did not."""

import collections
import dataclasses
import datetime
import enum
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import types

import ml_dtypes
import numpy as np
import pytest

from conformance import convert_weights, verify_changed, verify_synced
from conformance.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Moments = collections.namedtuple("Moments", "kernel bias")


@dataclasses.dataclass
class Settings:
    rate: float = 0.1
    held: object = None


class Stage(enum.Enum):
    TUNING = 2


class Attributes(dict):
    pass


def needs(package):
    return pytest.importorskip(package)


def network(torch, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def arrays(model):
    return {name: x.numpy() for name, x in model.state_dict().items()}


def assert_twins(old, new, model):
    verify_changed(old, new).assert_ok()
    verify_synced(model, new, previous=old).assert_ok()
    assert verify_synced(model, old, previous=old).diagnosis == ("no sync: the target is as it was",)
    assert verify_synced(new, old).status == "fail"
    assert verify_changed(new, new).status == "fail"


@pytest.fixture
def twins(torch, tmp_path):
    def check(save, name="w.pt"):
        old, new = tmp_path / f"old-{name}", tmp_path / f"new-{name}"
        save(network(torch, 0), old)
        save(model := network(torch, 1), new)
        assert_twins(old, new, model)
        return verify_synced(model, new)

    return check


BESIDE = {
    "dataclass": Settings,
    "namespace": lambda: types.SimpleNamespace(stage=Stage.TUNING, at=datetime.datetime(2030, 1, 1)),
    "enum as a key": lambda: {Stage.TUNING: 1, datetime.date(2030, 1, 1): 2},
    "meters": lambda: [collections.deque([0.5, 0.25], 8), collections.defaultdict(float, a=1.0)],
    "generators": lambda: [np.random.default_rng(0), np.random.RandomState(0)],
    "odd arrays": lambda: [np.array(["a", None], object), np.zeros(2, "i4,f4"), np.datetime64("2030")],
    "path": lambda: pathlib.PurePosixPath("runs/a"),
    "function": lambda: os.getcwd,
    "omegaconf": lambda: needs("omegaconf").OmegaConf.create({"a": {"b": [1, {"c": "${a.d}"}], "d": 2}}),
    "optax": lambda: needs("optax").adamw(0.1).init({"kernel": np.ones((3, 3), "f")}),
}


@pytest.mark.parametrize("kind", BESIDE)
def test_anything_beside_the_weights(kind, twins, torch):
    twins(lambda model, path: torch.save({"model": model.state_dict(), "more": BESIDE[kind]()}, path))


def test_what_is_unread_is_named(twins, torch):
    result = twins(lambda model, path: torch.save({"model": model.state_dict(), "stage": Stage.TUNING}, path))
    assert f"left unread, and not run: stage ({__name__}.Stage)" in result.summary()


def test_the_path_of_python_3_13(normal, tmp_path):
    data = pickle.dumps({"w": (w := normal(2, 2)), "to": pathlib.PurePosixPath("a")}, 2)
    (tmp_path / "w.pkl").write_bytes(data.replace(b"cpathlib\n", b"cpathlib._local\n"))
    verify_synced({"w": w}, tmp_path / "w.pkl").assert_ok()


@pytest.mark.parametrize("holder", [Settings, Attributes, Moments])
def test_weights_within_an_unknown_object_are_checked(holder, torch, tmp_path):
    made = {Settings: lambda x: Settings(held=x), Attributes: lambda x: Attributes(w=x)}
    made[Moments] = lambda x: Moments(x, None)
    for seed in (0, 1):
        still = made[holder](torch.ones(3, 3))
        torch.save({"model": network(torch, seed).state_dict(), "head": still}, tmp_path / f"{seed}.pt")
    (cause,) = verify_changed(tmp_path / "0.pt", tmp_path / "1.pt").diagnosis
    assert cause.startswith("did not train: head.")


def test_a_whole_module_keeps_its_roles_and_ties(twins, torch, tmp_path):
    twins(torch.save)
    twins(lambda *given: torch.save(*given, _use_new_zipfile_serialization=False), "legacy.pt")
    model = torch.nn.Sequential(
        *network(torch, 0), torch.nn.BatchNorm1d(2), torch.nn.Linear(8, 2, bias=False)
    )
    model[0].bias.requires_grad_(False)
    model[4].weight = model[2].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    torch.save({"net": torch.nn.DataParallel(model), "step": 1}, path := tmp_path / "whole.pt")
    roles = {row.tensor: row.group for row in verify_changed(path, path).rows}
    assert roles.keys() == model.state_dict().keys()
    assert (roles["0.weight"], roles["0.bias"], roles["3.running_var"]) == ("trainable", "frozen", "buffer")


def test_a_file_without_checksums(twins, torch):
    def save(model, path):
        torch.serialization.set_crc32_options(False)
        try:
            torch.save(model.state_dict(), path)
        finally:
            torch.serialization.set_crc32_options(True)

    twins(save)


def test_sparse_and_quantised_tensors_read_as_pytorch_has_them(torch, tmp_path):
    dense = torch.randn(6, 8) * (torch.rand(6, 8) < 0.4)
    tensors = {
        "coo": dense.to_sparse(),
        "rows": dense.to_sparse(1),
        "repeated": torch.sparse_coo_tensor([[0, 2, 0]], [1.0, 2.0, 4.0], (4,)),
        "none": torch.zeros(2, 3).to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 4)),
        "bsc": dense.to_sparse_bsc((3, 2)),
        "qint8": torch.quantize_per_tensor(dense, 0.03, 3, torch.qint8),
        "qint32": torch.quantize_per_tensor(dense, 0.03, 3, torch.qint32),
        "channels": torch.quantize_per_channel(
            dense, torch.rand(8) / 8, torch.arange(8) + 99, 1, torch.quint8
        ),
    }
    torch.save(tensors, tmp_path / "w.pt")
    torch.save(tensors, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    for source in (tmp_path / "w.pt", tmp_path / "legacy.pt", tensors):
        for name, found in convert_weights(source, {}).items():
            due = tensors[name].dequantize() if tensors[name].is_quantized else tensors[name].to_dense()
            np.testing.assert_array_equal(found, due.numpy(), name)


def test_a_sparse_index_beyond_the_shape(torch, tmp_path):
    torch.save({"w": torch.sparse_coo_tensor([[9]], [1.0], (4,), check_invariants=False)}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="a sparse tensor is damaged"):
        verify_synced({"w": torch.ones(4)}, tmp_path / "w.pt")


def test_four_bit_floats(torch, tmp_path):
    packed = torch.tensor([[0x21, 0xF7], [0x80, 0xC3]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    needs("safetensors.torch").save_file({"w": packed}, tmp_path / "w.safetensors")
    torch.save({"w": packed}, tmp_path / "w.pt")
    for source in (tmp_path / "w.safetensors", tmp_path / "w.pt", {"w": packed}):
        assert convert_weights(source, {})["w"].tolist() == [[0.5, 1, 6, -6], [0, 0, 1.5, -2]]


def distributed(model, path):
    optimizer = needs("torch").optim.Adam(model.parameters())
    _, state = needs("torch.distributed.checkpoint.state_dict").get_state_dict(model, optimizer)
    tree = {"app": {"model": model.state_dict(), "optim": state}, "step": 4}
    needs("torch.distributed.checkpoint").save(tree, checkpoint_id=path)


def orbax(**options):
    def save(model, path):
        library, params = needs("orbax.checkpoint"), arrays(model)
        tree = {"params": params, "opt_state": needs("optax").adam(0.1).init(params), "step": 4}
        library.Checkpointer(library.PyTreeCheckpointHandler(**options)).save(path, tree)

    return save


def managed(model, path):
    with (library := needs("orbax.checkpoint")).CheckpointManager(path) as manager:
        manager.save(7, args=library.args.StandardSave(arrays(model)))


def msgpack(model, path):
    path.write_bytes(needs("flax.serialization").to_bytes({"model": arrays(model), "step": np.int32(4)}))


def gguf(model, path):
    writer = needs("gguf").GGUFWriter(path, "llama")
    for name, x in arrays(model).items():
        writer.add_tensor(name, x)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def hdf5(model, path):
    with needs("h5py").File(path, "w") as file:
        file.update(arrays(model))


SAVERS = {
    "distributed": distributed,
    "orbax": orbax(),
    "orbax-files": orbax(use_ocdbt=False),
    "orbax-zarr3": orbax(use_zarr3=True),
    "orbax-manager": managed,
    "w.msgpack": msgpack,
    "checkpoint_7": msgpack,
    "w.gguf": gguf,
    "w.h5": hdf5,
}


@pytest.mark.parametrize("name", SAVERS)
def test_other_formats(name, twins):
    twins(SAVERS[name], name)


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_that_is_cut_short_or_lost_is_never_read_as_weights(name, torch, tmp_path):
    SAVERS[name](model := network(torch, 0), path := tmp_path / name)
    files = [x for x in path.rglob("*") if x.is_file()] or [path]
    largest = max((x for x in files if "metadata" not in str(x).lower()), key=lambda x: x.stat().st_size)
    os.truncate(largest, 300)
    for _ in range(2):
        with pytest.raises(InputError, match=name):
            verify_synced(model, path)
        largest.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("name", "package"),
    [("orbax", "tensorstore"), ("w.msgpack", "msgpack"), ("w.gguf", "gguf"), ("w.h5", "h5py")],
)
def test_a_missing_package_is_named(name, package, torch, tmp_path, monkeypatch):
    SAVERS[name](model := network(torch, 0), tmp_path / name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        verify_synced(model, tmp_path / name)


def test_an_export_is_read_only_if_the_folder_has_nothing_else(torch, saved, tmp_path):
    (tmp_path / "hub").mkdir()
    gguf(network(torch, 0), tmp_path / "hub/model.gguf")
    verify_synced(network(torch, 0), tmp_path / "hub").assert_ok()
    saved("hub/model.safetensors", arrays(network(torch, 1)))
    result = verify_synced(network(torch, 1), tmp_path / "hub")
    assert result.ok
    assert "not read: model.gguf" in result.summary()


def test_an_nnx_run_against_its_managers_folder(tmp_path):
    nnx, library = needs("flax.nnx"), needs("orbax.checkpoint")

    def run(seed):
        layer = nnx.Linear(3, 4, param_dtype=ml_dtypes.bfloat16, rngs=(rngs := nnx.Rngs(seed)))
        model = nnx.Sequential(layer, nnx.Dropout(0.1, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, needs("optax").adam(0.1), wrt=nnx.Param)}

    with library.CheckpointManager(tmp_path) as manager:
        states = {name: nnx.state(part) for name, part in run(0).items()}
        manager.save(3, args=library.args.Composite(state=library.args.PyTreeSave(states)))
    statuses = [verify_synced(each, tmp_path).status for each in (states, run(0), run(0)["model"], run(1))]
    assert statuses == ["pass", "pass", "pass", "fail"]


def test_a_msgpack_array_in_chunks(normal, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization := needs("flax.serialization"), "MAX_CHUNK_SIZE", 16)
    tree = {"w": normal(5, 3).astype(ml_dtypes.bfloat16)}
    (tmp_path / "w.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    verify_synced(tree, tmp_path / "w.msgpack").assert_ok()


KERAS = """
import sys, keras, numpy as np
layers = keras.layers
model = keras.Sequential([keras.Input((6,)), layers.Dense(4, "tanh"), layers.BatchNormalization()])
model.add(layers.Dropout(0.1))
model.add(layers.Dense(4, dtype="bfloat16", trainable=False))
model.compile(keras.optimizers.SGD(0.1, 0.9), "mse", metrics=["mae"])
for age in ("old", "new"):
    model.train_on_batch(np.random.randn(8, 6), np.random.randn(8, 4))
    model.save(f"{age}.keras"), model.save(f"{age}.h5"), model.save_weights(f"{age}.weights.h5")
model.save_weights("new.weights.json", max_shard_size=1.5e-7)
"""


@pytest.mark.slow
def test_keras(tmp_path):
    needs("jax"), needs("h5py")
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", KERAS], cwd=tmp_path, env=environment, check=True)
    for suffix, frozen in {"keras": (), "weights.h5": "*dense_1*", "h5": "*dense_1*"}.items():
        old, new = tmp_path / f"old.{suffix}", tmp_path / f"new.{suffix}"
        result = verify_changed(old, new, frozen=frozen)
        result.assert_ok()
        assert collections.Counter(x.group for x in result.rows) == {"trainable": 4, "buffer": 2, "frozen": 2}
        assert verify_synced(new, old, previous=old).diagnosis == ("no sync: the target is as it was",)
    for twin in ("new.weights.h5", "new.weights.json"):
        verify_synced(tmp_path / "new.keras", tmp_path / twin).assert_ok()


def test_no_format_reaches_outside_its_own_files(torch, tmp_path):
    model, h5py = network(torch, 0), needs("h5py")
    (outside := tmp_path / "outside").write_bytes(bytes(16))
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.create_dataset("0.bias", (4,), "f", external=[(outside, 0, 16)])
    with pytest.raises(InputError, match="lies in another file"):
        verify_synced(model, tmp_path / "w.h5")

    distributed(model, folder := tmp_path / "distributed")
    shutil.copy(folder / "__0_0.distcp", tmp_path / "_0.distcp")
    data = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(data.replace(b"__0_0.distcp", b"../_0.distcp"))
    with pytest.raises(InputError, match="outside the checkpoint's folder"):
        verify_synced(model, folder)


def test_the_metadata_of_a_distributed_checkpoint_runs_no_code(torch, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    distributed(model := network(torch, 0), folder := tmp_path / "distributed")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = MakesAFolder()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    verify_synced(model, folder).assert_ok()
    assert not (tmp_path / "ran").exists()
