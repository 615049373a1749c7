"""Results are made to be shared, so they say nothing of where their user keeps things."""

import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace

from conformance.results.case import CaseResult

_ROOT = r"(?:/(?![/\s])|[A-Za-z]:[\\/](?!/))"
_BARE = r"""[^\s"'`()\[\]<>,:;]"""
_QUOTED = rf"""(?<="){_ROOT}[^"\n]*(?=")|(?<='){_ROOT}[^'\n]*(?=')"""
# Also after a compiler's flag, in a file's address, and with a doubled slash, but not in a web address
_START = r"(?:(?<![\w./\\~…<)\]])|(?<=\s-[ILB])|(?<=file://)|(?<![^\s])/)"
_UNQUOTED = rf"{_START}{_ROOT}{_BARE}+"


def without_paths(text: str) -> str:
    """Of each absolute path, keeps the file's name, or its place in an installed package."""
    if "/" not in text and "\\" not in text:
        return text
    # These are found even with spaces in them, and after a compiler's -I.
    home = os.path.expanduser("~")  # noqa: PTH111 - Path.home() raises for a user who has none
    own = sorted((x for x in (home, str(Path.cwd()), sys.prefix) if len(Path(x).parts) > 2), key=len)
    known = "".join(rf"|{re.escape(folder)}(?![\w.-]){_BARE}*" for folder in reversed(own))

    def shortened(found: re.Match[str]) -> str:
        names = [name for name in re.split(r"[\\/]+", found[0]) if name]
        if len(names) < 2:
            return found[0]
        if found[0].rstrip("\\/") in own or names[-2] in ("home", "Users"):  # it would name the user
            return "…"
        installed = [place for place, name in enumerate(names) if name in ("site-packages", "dist-packages")]
        return "/".join(["…", *names[installed[-1] + 1 if installed else -1 :]])

    return re.sub(f"{_QUOTED}{known}|{_UNQUOTED}", shortened, text)


def _command_without_paths(command: str) -> str:
    """Released results named the user's files as they were typed."""
    if not re.search(rf"[ ']{_ROOT}", command):
        return command
    with suppress(ValueError):  # an open quote
        words = shlex.split(command)
        return shlex.join(PureWindowsPath(word).name if re.match(_ROOT, word) else word for word in words)
    return without_paths(command)


def shareable(result: CaseResult) -> CaseResult:
    return replace(
        result,
        message=without_paths(result.message),
        evidence=without_paths(result.evidence),
        known_bugs=tuple(map(without_paths, result.known_bugs)),
        conventions=tuple(map(without_paths, result.conventions)),
        contract=tuple(map(without_paths, result.contract)),
        rerun=_command_without_paths(result.rerun),
    )


def portable(path: Path, start: Path = Path()) -> str:
    """A way to it from `start` that does not name the home folder."""
    if not path.is_absolute():
        return str(path)
    with suppress(ValueError, RuntimeError):  # there is no home, or it is on another drive
        if path.is_relative_to(Path.home()) and not start.absolute().is_relative_to(Path.home()):
            return str("~" / path.relative_to(Path.home()))
        return os.path.relpath(path, start)
    return path.name
