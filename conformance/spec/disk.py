"""Writes a file whole or not at all."""

import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from conformance.errors import InputError


def write_atomically(path: Path, pieces: Iterable[bytes]) -> None:
    """Streams to a temporary file and renames it, so that a reader sees all of it or none."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        try:
            with partial.open("wb") as stream:
                stream.writelines(pieces)
            with suppress(OSError):  # the file is new, or its file system has no permissions
                shutil.copymode(path, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
