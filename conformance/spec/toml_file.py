"""Reads the TOML files that people type."""

import re
import sys
from pathlib import Path
from typing import TypeVar

import msgspec

from conformance.errors import InputError, unknown

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

T = TypeVar("T")


def read_toml(path: Path, schema: type[T]) -> T:
    try:
        data = path.read_bytes()
        # Windows editors add a byte order mark, and PowerShell writes UTF-16.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return msgspec.convert(tomllib.loads(text), schema)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: {_with_suggestion(str(error), schema)}") from None


def _with_suggestion(message: str, schema: type) -> str:
    found = re.fullmatch(r"Object contains unknown field `(.*?)`( - at .*)?", message)
    if not found:
        return message
    tables = msgspec.json.schema_components([schema])[1].values()
    keys = {key for table in tables for key in table["properties"]}
    return f"{unknown('key', found[1], keys)}{found[2] or ''}"
