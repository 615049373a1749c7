"""Keeps the oracle's estimates on disk, since the ensemble is most of what a run costs.

An entry is named by a digest of all that it depends on: the arguments, the planted faults, our source and
NumPy's version. So a hit gives the very bits that computing would, and any file can be deleted at any time.
"""

import contextlib
import hashlib
import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec

import msgspec
import numpy as np

from conformance.errors import InputError
from conformance.files import cache_folder, source_digest, write_atomically
from conformance.oracle.expect.ensemble import Estimate, Key
from conformance.oracle.formula import replacements_in_force

P = ParamSpec("P")

_MOST_BYTES = 2**30


@dataclass(frozen=True)
class Cache:
    folder: Path | None = None  # with none, everything is computed
    _added: list[Path] = field(default_factory=list)

    def recall(
        self, expect: Callable[P, dict[Key, Estimate]], *args: P.args, **kwargs: P.kwargs
    ) -> dict[Key, Estimate]:
        faults = replacements_in_force()
        if self.folder is None or not all(faults):  # one without a name cannot be told from another
            return expect(*args, **kwargs)
        question = _ENCODER.encode((source_digest(), np.__version__, faults, expect.__name__, args, kwargs))
        path = self.folder / hashlib.sha256(question).hexdigest()[:32]
        with contextlib.suppress(OSError, ValueError):
            return _unpacked(path.read_bytes())
        estimates = expect(*args, **kwargs)
        _store(path, _packed(estimates))
        self._added.append(path)
        return estimates

    def prune(self) -> None:
        """Drops the oldest entries beyond the limit. A run that added none is spared the scan."""
        if self.folder is None or not self._added:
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


def _packed(estimates: dict[Key, Estimate]) -> bytes:
    shapes = [(key, estimate.value.shape) for key, estimate in estimates.items()]
    numbers = np.concatenate([np.stack(np.broadcast_arrays(*each)).ravel() for each in estimates.values()])
    body = msgspec.msgpack.encode((shapes, numbers.astype("<f8").tobytes()))
    return zlib.crc32(body).to_bytes(4, "little") + body


def _unpacked(content: bytes) -> dict[Any, Estimate]:
    if len(content) < 5 or zlib.crc32(content[4:]).to_bytes(4, "little") != content[:4]:
        raise ValueError("damaged")
    shapes, data = msgspec.msgpack.decode(content[4:])
    numbers, estimates, start = np.frombuffer(data, "<f8"), {}, 0
    for key, shape in shapes:
        both = numbers[start : (start := start + 2 * math.prod(shape))].reshape(2, *shape)
        estimates[tuple(key) if isinstance(key, list) else key] = Estimate(both[0, ...], both[1, ...])
    return estimates


def _store(path: Path, content: bytes) -> None:
    """A cache that cannot be written only makes the next run slow."""
    with contextlib.suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, [content])
