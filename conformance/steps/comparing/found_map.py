"""Writes the pairing that a comparison found, and never over a file that a person has changed."""

import zlib
from itertools import count
from pathlib import Path

from conformance.files import write_atomically
from conformance.tensors.name_map import NameMap, map_text


def free_path(folder: Path) -> Path:
    names = (f"map.found{'' if number == 1 else f'-{number}'}.toml" for number in count(1))
    return next(path for name in names if not (path := folder / name).exists() or _is_unedited(path))


def write_found_map(path: Path, name_map: NameMap, comments: list[str]) -> None:
    text = map_text(name_map, comments).encode()
    write_atomically(path, [_seal(text), text])


def _is_unedited(path: Path) -> bool:
    try:
        seal, newline, text = path.read_bytes().partition(b"\n")
    except OSError:
        return False
    return seal + newline == _seal(text)


def _seal(text: bytes) -> bytes:
    return b"# Found by compare, which replaces this file unless you edit it (%08x).\n" % zlib.crc32(text)
