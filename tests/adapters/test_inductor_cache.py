"""A compiler that is killed must not spoil later runs."""

import sys
from pathlib import Path

import ml_dtypes
import pytest

pytest.importorskip("torch")
from filelock import FileLock

from conformance.adapters.torch.inductor_cache import discard_half_linked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is about ELF files")


def test_only_broken_libraries_that_nobody_is_linking_are_discarded(tmp_path):
    whole = next(Path(ml_dtypes.__file__).parent.glob("*.so")).read_bytes()
    libraries = {
        "whole": whole,
        "empty": b"",
        "headless": bytes(64) + whole[64:],
        "cut": whole[:4096],
        "linking": b"",
    }
    for folder in ("ab", "locks"):
        (tmp_path / folder).mkdir()
    for name, content in libraries.items():
        (tmp_path / "ab" / f"{name}.main.so").write_bytes(content)

    with FileLock(tmp_path / "locks/linking.lock"):
        discard_half_linked(tmp_path)
    assert {path.name for path in (tmp_path / "ab").iterdir()} == {"whole.main.so", "linking.main.so"}


@pytest.mark.full
def test_a_run_goes_on_from_a_half_linked_cache(sound_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    selection = ("torch", "--mode", "compiled", "-k", "sgd/nesterov-decay")
    sound_run(*selection)
    next(tmp_path.glob("cache/*/*.main.so")).write_bytes(b"")
    assert [result.status for result in sound_run(*selection)] == ["pass"]
