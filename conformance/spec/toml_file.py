"""Reads the TOML files that people type."""

import re
import sys
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from conformance.errors import InputError, unknown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 100_000_000

T = TypeVar("T")


def read_toml(path: Path, schema: type[T], what: str, version: int) -> T:
    """A file without a `format` key has the format `version`."""
    try:
        table = tomllib.loads(_read_text(path))
        # First, as a newer format has keys that this one does not know.
        if isinstance(found := table.get("format"), int) and found != version:
            raise InputError(f"{what} of format {found}, and this version reads {version}; upgrade it")
        return msgspec.convert(table, schema)
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError:
        cause = "not UTF-8 text; save it as UTF-8"
    except RecursionError:
        cause = "nested too deeply"
    except (ValueError, msgspec.ValidationError) as error:
        cause = " ".join(_with_suggestion(str(error), schema).splitlines())
    raise InputError(f"{path}: {cause}")


def _read_text(path: Path) -> str:
    with path.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES:,} bytes")
    # Windows editors add a byte order mark, and PowerShell writes UTF-16.
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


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
