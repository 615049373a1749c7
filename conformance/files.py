"""Files: the one atomic write, the one TOML read, the cache folder, and a digest of our source."""

import hashlib
import json
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import platformdirs

from conformance.errors import InputError, unknown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 100_000_000

T = TypeVar("T")


def cache_folder(name: str) -> Path:
    """A folder in the suite's cache, for what may be kept between runs, such as compiled code."""
    return platformdirs.user_cache_path("train-conformance", appauthor=False) / name


@cache
def source_digest() -> str:
    """Of all of the core, so that no move of a file can take it out of sight."""
    core = Path(__file__).parent
    beside = {core / "adapters", core / "references"}  # they lie inside only once installed
    return digest_of(file for file in core.rglob("*.py") if beside.isdisjoint(file.parents))


def digest_of(sources: Iterable[Path]) -> str:
    """The same on every system, whatever git did to the line endings."""
    lines = (line for file in sorted(sources, key=Path.as_posix) for line in file.read_bytes().splitlines())
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Streams to a temporary file and renames it, so that a reader sees all of it or none."""
    with staged(path, chunks):
        pass


@contextmanager
def staged(path: Path, chunks: Iterable[bytes]) -> Iterator[None]:
    """The block runs once the content is safely on disk, and the rename follows it."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        try:
            with partial.open("wb") as stream:
                stream.writelines(chunks)
            yield
            with suppress(OSError):  # the file is new, or its file system has no permissions
                shutil.copymode(path, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None


def read_toml(path: Path, schema: type[T], what: str, version: int) -> T:
    """A file without a `format` key has the format `version`."""
    try:
        table = tomllib.loads(read_text(path))
        # First, as a newer format has keys that this one does not know.
        if isinstance(found := table.get("format"), int) and found != version:
            raise InputError(f"{what} of format {found}, and this version reads {version}; upgrade it")
        return msgspec.convert(table, schema)
    except RecursionError:
        cause = "nested too deeply"
    except (ValueError, msgspec.ValidationError) as error:
        cause = " ".join(_with_suggestion(str(error), schema).splitlines())
    raise InputError(f"{path}: {cause}")


def read_text(path: Path) -> str:
    """Its errors leave the file's name to the caller."""
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"larger than the limit of {MAX_BYTES:,} bytes")
        return data.decode(json.detect_encoding(data))  # Windows adds byte order marks, or writes UTF-16
    except OSError as error:
        raise InputError(error.strerror) from None
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it as UTF-8") from None


def _with_suggestion(message: str, schema: type) -> str:
    def field(table: Any, name: str) -> Any:
        return next(each.type for each in table.fields if each.name == name)

    top: Any = msgspec.inspect.type_info(schema)
    if found := re.fullmatch(
        r"Object contains unknown field `(.*?)`( - at `\$\.(\w+).*)?", message, re.DOTALL
    ):
        table = field(top, found[3]).item_type if found[3] else top  # one of an array of tables
        return f"{unknown('key', found[1], (each.name for each in table.fields))}{found[2] or ''}"
    if found := re.fullmatch(
        r"Invalid enum value '(.*)'( - at `\$\.(\w+)\[\d+\]\.(\w+)`)", message, re.DOTALL
    ):
        choices = field(field(top, found[3]).item_type, found[4]).values
        return f"{unknown(found[4], found[1], filter(None, choices))}{found[2]}"
    if found := re.fullmatch(r"Expected `array`, got `object` - at `\$\.(\w+)`", message):
        return f"write [[{found[1]}]], with two brackets, above each entry"
    return message
