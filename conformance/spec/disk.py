"""Files of our own: where the caches live, and how a file is written whole or not at all."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from conformance.errors import InputError


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "train-conformance", name)


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Streams to a temporary file and renames it, so that a reader sees all of it or none."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        try:
            with partial.open("wb") as stream:
                stream.writelines(pieces)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
