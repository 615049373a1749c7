"""A file beyond a stated limit is refused in one line, and in little memory."""

import io
import os
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def with_length(header):
    return len(header).to_bytes(8, "little") + header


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
    "doubling.pkl": (lambda: doubling(60), None, "more than 5,000,000 operations"),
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
