"""Every reader: a mutated file opens or is refused in one line."""

import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from by_hand import ADAM, start, train
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conformance import compare, convert_weights, record, snapshot, verify_changed, verify_synced
from conformance.errors import InputError
from conformance.runner.known_bugs import read_declarations
from conformance.tensors.formats.safetensors_file import read_arrays, write_arrays

ARRAYS = {
    "a": np.arange(12, dtype="f4").reshape(3, 4),
    "b": np.arange(12.0).reshape(4, 3).T,
    "n": np.array(3),
}
MAP = """format = 1
ignore = ["n"]
[[tensor]]
source = ["a"]
target = ["x", "y"]
axis = -1
sizes = [1, 3]
transpose = [1, 0]
[[tensor]]
source = "*b"
target = "*c"
reshape = [-1, 2]
"""
KNOWN_BUGS = Path(__file__).parent / "samples" / "known-bugs-1.toml"


# Samples. Each is written into a folder, and gives the function that reads it all.


def checked(path):
    return lambda: (verify_changed(path, path), verify_synced(path, path, previous=path))


def safetensors(folder):
    write_arrays(folder / "w.safetensors", ARRAYS, {"format": "pt"})
    return checked(folder / "w.safetensors")


def snapshots(folder, digest=False):
    snapshot(ARRAYS | {"tied": ARRAYS["a"]}, digest=digest).save(folder / "w.safetensors")
    return checked(folder / "w.safetensors")


def npz(folder, save=np.savez):
    save(folder / "w.npz", **ARRAYS)
    return checked(folder / "w.npz")


def pkl(folder, protocol):
    (folder / "w.pkl").write_bytes(pickle.dumps({"state_dict": ARRAYS, "epoch": np.int64(1)}, protocol))
    return checked(folder / "w.pkl")


def pt(folder, zipped):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.tensor(array) for name, array in ARRAYS.items()}
    tensors |= {"strided": tensors["a"][:2, ::2], "fp8": tensors["a"].to(torch.float8_e5m2)}
    torch.save(tensors, folder / "w.pt", _use_new_zipfile_serialization=zipped)
    return checked(folder / "w.pt")


def mge(folder):
    megengine = pytest.importorskip("megengine")
    megengine.save({name: megengine.Parameter(x) for name, x in ARRAYS.items()}, str(folder / "w.mge"))
    return checked(folder / "w.mge")


def index(folder):
    for name, array in ARRAYS.items():
        write_arrays(folder / f"{name}.safetensors", {name: array}, {})
    listing = {
        "metadata": {"total_size": 152},
        "weight_map": {name: f"{name}.safetensors" for name in ARRAYS},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    return checked(folder)


def name_map(folder):
    (path := folder / "map.toml").write_text(MAP)
    target = convert_weights(ARRAYS, path)
    return lambda: (convert_weights(ARRAYS, path), verify_synced(ARRAYS, target, map=path))


def known_bugs(folder):
    (folder / "bugs.toml").write_bytes(KNOWN_BUGS.read_bytes().partition(b"\n")[2])  # without its comment
    return lambda: read_declarations(folder / "bugs.toml")


def recording(folder):
    """Of another precision, so that the update is replayed; begun midway, so that there are slots."""
    moments = {
        "count": np.array(0),
        "mu": start(),
        "nu": {name: {"w": x["w"] ** 2} for name, x in start().items()},
    }
    train(
        train(folder, settings=ADAM | {"clip_norm": 9.0}, opt_state=moments) / "float64",
        dtype=np.float64,
        steps=1,
    )
    return both_ways(folder, train(folder.with_name("other"), dtype=np.float64, settings=ADAM))


def torch_recording(folder):
    """With buffers and activations, against a model that differs, so that they are read."""
    torch = pytest.importorskip("torch")
    for path, eps in {folder: 1e-5, folder.with_name("other"): 1e-1}.items():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv1d(2, 8, 3), torch.nn.BatchNorm1d(8, eps))
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(3, 2, 5)
        with record(path, model, optimizer, activations=True) as run:
            (loss := model(x).exp().mean()).backward()
            optimizer.step()
            run.step(loss=loss, batch=x)
    return both_ways(folder, path)


def both_ways(folder, other):
    return lambda: [
        (each.summary(), each.to_json()) for each in (compare(folder, other), compare(other, folder))
    ]


SAMPLES = {
    "safetensors": safetensors,
    "snapshot": snapshots,
    "digests": lambda folder: snapshots(folder, digest=True),
    "npz": npz,
    "compressed npz": lambda folder: npz(folder, np.savez_compressed),
    "pickle 2": lambda folder: pkl(folder, 2),
    "pickle 5": lambda folder: pkl(folder, 5),
    "torch zip": lambda folder: pt(folder, True),
    "torch legacy": lambda folder: pt(folder, False),
    "mge": mge,
    "index": index,
    "map": name_map,
    "known bugs": known_bugs,
    "recording": recording,
    "torch recording": torch_recording,
}


# Mutations. Blind ones mostly stop at the first checksum or length, so others go inside and mend those.

TOKEN = re.compile(rb'"[^"\\]*"|-?\d[\d.e-]*|true|false|null|\[[^][]*\]|\{[^{}]*\}')
ODD_TOKENS = [
    b"0",
    b"-1",
    b"7",
    b"0.5",
    b"1e308",
    b"9" * 19,
    b"9" * 30,
    b'""',
    b'"\\n"',
    b"[]",
    b"{}",
    b"null",
]
TENSOR_CHANGES = [
    lambda x: x[None],
    lambda x: x.reshape(-1)[:1],
    lambda x: x.reshape(-1)[:0],
    lambda x: np.zeros((), x.dtype),
    lambda x: np.zeros_like(x),
    lambda x: np.full(x.shape, np.nan),
    lambda x: np.full(x.shape, 1e308),
    *(lambda x, kind=kind: x.astype(kind) for kind in ("?", "i8", "f2", "c8")),
]


def edited(data, random):
    tokens = list(TOKEN.finditer(data))
    if tokens and random.random() < 0.5:
        token = random.choice(tokens)
        return (
            data[: token.start()]
            + random.choice([*ODD_TOKENS, random.choice(tokens)[0]])
            + data[token.end() :]
        )
    at, byte = random.randrange(len(data) + 1), bytes([random.choice([0, 255, 57, random.randrange(256)])])
    return data[:at] + random.choice([byte + data[at + 1 :]] * 5 + [byte + data[at:], data[at + 1 :], b""])


def mutate(path, random):
    data = path.read_bytes()
    depth = random.randrange(3)
    if depth and data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(path, "w") as new:
            chosen = random.choice([name for name in old.namelist() if name.endswith((".pkl", ".npy"))])
            for info in old.infolist():
                content = old.read(info)
                new.writestr(info, edited(content, random) if info.filename == chosen else content)
    elif depth == 1 and path.suffix == ".safetensors":
        end = 8 + int.from_bytes(data[:8], "little")
        header = edited(data[8:end], random)
        path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    elif depth == 2 and path.suffix == ".safetensors" and (found := read_arrays(path))[0]:
        arrays, metadata = found
        array = arrays.pop(name := random.choice(sorted(arrays)))
        change = random.choice([*TENSOR_CHANGES, None])
        write_arrays(path, arrays | ({name: change(array)} if change else {}), metadata)
    else:
        for _ in range(1 + depth // 2):
            data = edited(data, random)
        path.write_bytes(data)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast", "ignore:invalid escape sequence")
@pytest.mark.filterwarnings("ignore:.*matches nothing")
@pytest.mark.parametrize("times", [1, pytest.param(40, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.megengine] * (kind == "mge")) for kind in SAMPLES]
)
def test_a_mutated_file_opens_or_is_refused_in_one_line(kind, times, tmp_path):
    (folder := tmp_path / "sample").mkdir()
    read = SAMPLES[kind](folder)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    files += [path for path in files if path.suffix == ".json"] * 4
    read()
    refusals = []

    @settings(
        derandomize=True,
        deadline=None,
        max_examples=times * (20 if "recording" in kind else 100),
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(st.randoms(use_true_random=True))
    def survives(random):
        path = random.choice(files)
        whole = path.read_bytes()
        mutate(path, random)
        try:
            read()
        except InputError as error:
            refusals.append(str(error))
        finally:
            path.write_bytes(whole)

    survives()
    assert len(refusals) > 5 * times
    # A map that still parses may leave the two sides nothing in common, which is no file's fault.
    named = re.compile(rf"({re.escape(str(tmp_path))}|no tensor name in common).*")
    assert [text for text in refusals if not named.fullmatch(text)] == []
