"""Keeps the oracle's estimates on disk, since the ensemble is most of what a run costs.

An entry is named by a digest of all that it depends on: the arguments, the planted faults, our source and
NumPy's version. So a hit gives the very bits that computing would, and any file can be deleted at any time.
"""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec

import msgspec
import numpy as np

from conformance.errors import InputError
from conformance.files import cache_folder, source_digest, write_atomically
from conformance.oracle.expect.ensemble import Estimate, Key, Pending
from conformance.oracle.formula import replacements_in_force
from conformance.spec import Array

P = ParamSpec("P")

_MOST_BYTES = 2**30


@dataclass
class Cache:
    folder: Path | None = None  # with none, everything is computed
    has_grown: bool = False

    def recall(
        self, expect: Callable[P, dict[Key, Estimate]], *args: P.args, **kwargs: P.kwargs
    ) -> dict[Key, Estimate]:
        faults = replacements_in_force()
        if self.folder is None or not all(faults):  # one without a name cannot be told from another
            return expect(*args, **kwargs)
        question = _ENCODER.encode((source_digest(), np.__version__, faults, expect.__name__, args, kwargs))
        path = self.folder / hashlib.sha256(question).hexdigest()[:32]
        if both := _load(path):
            return {key: Estimate(x[0, ...], x[1, ...]) for key, x in both.items()}
        estimates = expect(*args, **kwargs)
        if pending := next((x.sigma for x in estimates.values() if isinstance(x.sigma, Pending)), None):
            pending.ensemble.recall = partial(self._stage, path)
        else:
            self._store(path, {key: _stacked(x) for key, x in estimates.items()})
        return estimates

    def _stage(self, whole: Path, members: int, compute: Callable[[], dict[Key, Array]]) -> dict[Key, Array]:
        """Each has an entry, so that how far an earlier run got changes no score."""
        path = whole.with_suffix(f".{members}")
        if not (sums := _load(path)):
            self._store(path, sums := compute())
        return sums

    def _store(self, path: Path, arrays: Mapping[Key, Array]) -> None:
        """A cache that cannot be written only makes the next run slow."""
        with contextlib.suppress(OSError, InputError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _packed(arrays))
        self.has_grown = True

    def prune(self) -> None:
        """Drops the oldest entries beyond the limit. A run that added none is spared the scan."""
        if self.folder is None or not self.has_grown:
            return
        with contextlib.suppress(OSError):  # another run may be pruning too
            entries = sorted((e.stat().st_mtime, e.stat().st_size, e.path) for e in os.scandir(self.folder))
            excess = sum(size for _, size, _ in entries) - _MOST_BYTES
            for _, size, path in entries:
                if excess <= 0:
                    break
                Path(path).unlink(missing_ok=True)
                excess -= size


NO_CACHE = Cache()


def user_cache() -> Cache:
    return Cache(cache_folder("oracle"))


def _content(value: object) -> object:
    array = np.asarray(value)
    return str(array.dtype.type), array.dtype.byteorder, array.shape, array.tobytes()


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_content)


def _stacked(estimate: Estimate) -> Array:
    both = np.empty((2, *estimate.value.shape))
    both[0], both[1] = estimate
    return both


def _packed(arrays: Mapping[Key, Array]) -> list[bytes]:
    entries = [(key, x.shape, x.astype("<f8", copy=False).tobytes()) for key, x in arrays.items()]
    body = msgspec.msgpack.encode(entries)
    return [zlib.crc32(body).to_bytes(4, "little"), body]


def _load(path: Path) -> dict[Any, Array]:
    """Nothing, if the entry is missing or damaged."""
    try:
        content = memoryview(path.read_bytes())
    except OSError:
        return {}
    if len(content) < 5 or zlib.crc32(content[4:]).to_bytes(4, "little") != content[:4]:
        return {}
    return {
        tuple(key) if isinstance(key, list) else key: np.frombuffer(data, "<f8").reshape(shape)
        for key, shape, data in msgspec.msgpack.decode(content[4:])
    }
