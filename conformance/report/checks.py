"""Reads the results of checks of a user's own model, as `--json` and `to_json()` give them."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from conformance.errors import InputError, blaming
from conformance.files import read_text
from conformance.report.paths import portable, without_paths
from conformance.results.check import CheckResult
from conformance.results.finding import Finding
from conformance.results.run import FORMAT


class ReportedCheck(Struct, frozen=True):
    """The result of `compare` or of a `verify_` function, under the name of its file."""

    title: str
    result: CheckResult


class _Kind(Struct):
    check: str
    format: int = FORMAT


def read_checks(paths: Sequence[Path]) -> list[ReportedCheck]:
    names = [path.name for path in paths]
    titles = names if len({*names}) == len(names) else map(portable, paths)
    return [ReportedCheck(title, _read(path)) for title, path in zip(titles, paths, strict=True)]


def _read(path: Path) -> CheckResult:
    with blaming(path):
        try:
            text = read_text(path)
            if (version := _format_of(text)) > FORMAT:
                raise InputError(f"format {version} is newer than this release reads ({FORMAT}); upgrade")
            result = msgspec.json.decode(text, type=CheckResult)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"damaged: {error}") from None
    return _shareable(result)


def _shareable(result: CheckResult) -> CheckResult:
    def bare(found: Finding) -> Finding:
        return replace(found, message=without_paths(found.message))

    said = ("diagnosis", "advice", "untested", "notes")
    texts = {field: tuple(map(without_paths, getattr(result, field))) for field in said}
    layers = (
        replace(x, stages={stage: bare(each) for stage, each in x.stages.items()}) for x in result.layers
    )
    return replace(result, rows=tuple(map(bare, result.rows)), layers=tuple(layers), **texts)


def _format_of(text: str) -> int:
    try:
        return msgspec.json.decode(text, type=_Kind).format
    except msgspec.DecodeError as error:
        raise InputError(f"not a folder of results, nor what a check prints with --json ({error})") from None
