"""Every reader: a mutated file opens or is refused in one line, and so is one beyond a limit."""

import io
import json
import os
import pickle
import re
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from by_hand import ADAM, start, train
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from conformance import compare, convert_weights, record, snapshot, verify_changed, verify_synced
from conformance.errors import InputError
from conformance.spec.declarations import read_declarations
from conformance.spec.safetensors_file import read_arrays, write_arrays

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
# Format 1, with every key. It has to keep opening as it stands.
KNOWN_BUGS = """format = 1
[[convention]]
fault = "rmsprop-eps-inside-root"
summary = "根号内的 eps"
backend = "torch"
[[bug]]
name = "stuck"
summary = "statistics stay"
versions = "torch>=2.13,<2.14"
modes = ["compiled"]
devices = ["cpu"]
cases = ["model/*"]
when = ["batchnorm|lstm", "!batchnorm.frozen"]
tensors = ["buffer/*"]
error = "^Type.{1,9}"
intermittent = true
spoils_later_steps = true
report = "not yet"
"""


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
    (folder / "bugs.toml").write_text(KNOWN_BUGS, "utf-8")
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
        path.write_bytes(with_length(edited(data[8:end], random)) + data[end:])
    elif depth == 2 and path.suffix == ".safetensors" and (found := read_arrays(path))[0]:
        arrays, metadata = found
        array = arrays.pop(name := random.choice(sorted(arrays)))
        change = random.choice([*TENSOR_CHANGES, None])
        write_arrays(path, arrays | ({name: change(array)} if change else {}), metadata)
    else:
        for _ in range(1 + depth // 2):
            data = edited(data, random)
        path.write_bytes(data)


def with_length(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.filterwarnings("ignore:overflow encountered in cast", "ignore:invalid escape sequence")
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


# Limits


def zipped(member, data, method=zipfile.ZIP_DEFLATED, size=None):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        archive.writestr(member, data)
        archive.filelist[0].file_size = size or len(data)
    return stream.getvalue()


def npy_header(shape, fortran_order=False):
    header = {"descr": "|u1", "fortran_order": fortran_order, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def claiming(*shape, **options):
    header = npy_header(shape, **options)
    return zipped("w.npy", header + bytes(1 << 16), size=len(header) + int(np.prod(shape)))


def doubling(times):
    tree = ()
    for _ in range(times):
        tree = (tree, tree)
    return pickle.dumps(tree)


HUGE = 1 << 32  # bytes of a sparse file that starts as given
ENTRY = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
BEYOND = {
    "header.safetensors": (lambda: (HUGE - 8).to_bytes(8, "little") + b"{", HUGE, "the limit is 100,000,000"),
    "index.json": (lambda: b"{", HUGE, "the limit is 100,000,000"),
    "size.toml": (lambda: b"#", HUGE, "limit of 100,000,000"),
    "size/record.json": (lambda: b"{", HUGE, "limit of 100,000,000"),
    "pickle.pt": (lambda: zipped("a/data.pkl", b"N.", size=HUGE), None, "the limit is 100,000,000"),
    "count.safetensors": (
        lambda: with_length(b"{%b}" % b",".join(ENTRY % index for index in range(1_000_001))),
        None,
        "the limit is 1,000,000",
    ),
    "count.npz": (
        lambda: zipped("w.npy", b"") + struct.pack("<4s28xQ58x", b"PK\x06\x06", 10**7),
        None,
        "the limit is 1,000,000",
    ),
    "unpacked.npz": (lambda: claiming(1 << 40), None, "the limit is 274,877,906,944"),
    "whole.npz": (lambda: claiming(4096, 4096, 4096, fortran_order=True), None, "truncated"),
    "bzip2.npz": (lambda: zipped("w.npy", b"", zipfile.ZIP_BZIP2), None, "another method than deflate"),
    "key.pkl": (lambda: b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.", None, "nested more than 100 deep"),
    "doubling.pkl": (lambda: doubling(60), None, "more than 50,000,000 operations"),
    "length.pkl": (lambda: b"\x80\x05\x8e" + HUGE.to_bytes(8, "little"), None, "damaged pickle"),
    "deep.safetensors": (lambda: with_length(b'{"w":' + b"[" * 1_000_000), None, "damaged header"),
    "deep.json": (lambda: b"[" * 1_000_000, None, "not an index"),
    "deep.toml": (lambda: b"ignore = " + b"[" * 1_000_000, None, "nested too deeply"),
    "deep/record.json": (lambda: b'{"x":' + b"[" * 1_000_000, None, "damaged manifest"),
}
CAPPED = """
import resource, sys
from click.testing import CliRunner
from conformance.cli import main
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # so that a hang ends
for path in sys.argv[1:]:
    if path.endswith("record.json"):
        arguments = ["compare", *[path.removesuffix("record.json")] * 2]
    else:
        arguments = ["weights", "synced", path, path, *["--map", path] * path.endswith(".toml")]
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    print(done.exit_code, done.output, end="")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_what_is_beyond_a_limit_is_refused_in_a_gigabyte(tmp_path):
    paths = [tmp_path / name for name in BEYOND]
    for path, (content, size, _) in zip(paths, BEYOND.values(), strict=True):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content())
        if size:
            os.truncate(path, size)
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True)
    shutil.rmtree(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    for line, (name, (*_, cause)) in zip(done.stdout.splitlines(), BEYOND.items(), strict=True):
        assert line.startswith("2 error: "), name
        assert cause in line


# Known-bug files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_known_bugs_of_format_1_keep_opening(encoding, tmp_path):
    (path := tmp_path / "已知 bugs.TOML").write_text(KNOWN_BUGS, encoding, newline="\r\n")
    found = read_declarations(path)
    assert [each.summary for each in found.convention + found.bug] == ["根号内的 eps", "statistics stay"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2\nnovelty = 1", "a known-bug file of format 2, and this version reads 1"),
        ("[[bug]]", "[[bugs]]", "did you mean 'bug'"),
        ("backend =", "backends =", "did you mean 'backend'"),
        ("backend =", "tensors =", "unknown key 'tensors'; choose from backend"),  # a bug has it
        ("{1,9}", "{99999999999}", "no regular expression"),
    ],
)
def test_a_newer_or_mistyped_known_bug_file_is_refused(old, new, cause, tmp_path):
    (path := Path(tmp_path, "bugs.toml")).write_text(KNOWN_BUGS.replace(old, new), "utf-8")
    with pytest.raises(InputError, match=cause):
        read_declarations(path)
