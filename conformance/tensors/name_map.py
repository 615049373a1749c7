"""The map file: how the tensors of one model are named and laid out in another."""

import difflib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from conformance.errors import InputError
from conformance.files import read_toml
from conformance.tensors import views
from conformance.tensors.digests import Entries, Entry
from conformance.tensors.names import Wildcards, unwrapped, wildcard
from conformance.tensors.tensor import LazyTensor

FORMAT = 1
MapLike = str | os.PathLike[str] | Mapping[Any, Any]
_Names = str | Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]


class Rule(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The sources are joined, then split into the targets; each target is transposed, then reshaped."""

    source: _Names
    target: _Names | None = None  # the same as the source
    axis: int = 0
    sizes: tuple[Annotated[int, msgspec.Meta(gt=0)], ...] | None = None  # equal parts
    transpose: bool | tuple[int, ...] = False
    reshape: tuple[Annotated[int, msgspec.Meta(ge=-1)], ...] | None = None

    def __post_init__(self) -> None:
        if len({name.count("*") for name in self.sources + self.targets}) > 1:
            raise ValueError("every source and target needs the same number of *")
        if self.sizes is not None and len(self.sizes) != len(self.targets):
            raise ValueError(f"{len(self.sizes)} sizes for {len(self.targets)} targets")

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source

    @property
    def targets(self) -> tuple[str, ...]:
        return (self.target,) if isinstance(self.target, str) else self.target or self.sources

    @property
    def only_renames(self) -> bool:
        is_one_to_one = len(self.sources) == len(self.targets) == 1
        return is_one_to_one and self.transpose is False and self.reshape is None


class NameMap(msgspec.Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    format: int = FORMAT
    ignore: tuple[str, ...] = ()
    tensor: tuple[Rule, ...] = ()

    def ignores(self, name: str) -> bool:
        return any(self._ignored.matches(name))

    @cached_property
    def _ignored(self) -> Wildcards:
        return Wildcards(self.ignore)


class Fusion(NamedTuple):
    """The parts of a fused tensor, in the map's order."""

    rule: Rule
    parts: dict[str, LazyTensor]


@dataclass
class Mapped:
    tensors: Entries = field(default_factory=dict)  # under the target's names, in its layout
    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the source names of each
    fusions: dict[str, Fusion] = field(default_factory=dict)
    unused: list[Rule] = field(default_factory=list)
    ruled: set[str] = field(default_factory=set)  # made by a rule; the others only kept their names

    @cached_property
    def notes(self) -> list[str]:
        names = list(dict.fromkeys(name for origin in self.origins.values() for name in origin))
        # Only the first gets a suggestion: the search is slow, and a wrong prefix idles every rule.
        return [_idle(rule, [] if index else names) for index, rule in enumerate(self.unused)]


def open_map(map: object) -> NameMap:
    """Nothing, a TOML file, a mapping that has such a file's structure, or a mapping of renames."""
    if map is None:
        return NameMap()
    if isinstance(map, str | os.PathLike):
        return read_toml(Path(map), NameMap, "a map", FORMAT)
    if not isinstance(map, Mapping):
        raise InputError(f"map: expected the path of a TOML file or a dict, not {type(map).__name__}")
    if "ignore" in map or any(not isinstance(map.get(key, ""), str) for key in ("format", "tensor")):
        table = dict(map)
    elif all(isinstance(name, str | list | tuple) for pair in map.items() for name in pair):
        table = {"tensor": [{"source": source, "target": target} for source, target in map.items()]}
    else:
        raise InputError('map: a dict of renames gives a name for each name, as in {"old.*": "new.*"}')
    try:
        name_map = msgspec.convert(table, NameMap)
    except msgspec.ValidationError as error:
        raise InputError(f"map: {error}") from None
    if name_map.format != FORMAT:
        raise InputError(f"map: of format {name_map.format}, and this version reads {FORMAT}; upgrade it")
    return name_map


def map_label(map: object) -> str:
    """What messages call it."""
    return os.fspath(map) if isinstance(map, str | os.PathLike) else "map"


def map_text(name_map: NameMap, comments: Iterable[str] = ()) -> str:
    def assignments(table: dict[str, Any]) -> str:
        # Strings, integers, booleans and lists of them are spelt in TOML as in JSON, but for DEL.
        lines = (f"{key} = {json.dumps(x, ensure_ascii=False)}\n" for key, x in table.items())
        return "".join(lines).replace("\x7f", r"\u007f")

    head = "".join(f"# {''.join(filter(str.isprintable, comment))}\n" for comment in comments)
    head += assignments({"format": name_map.format, "ignore": name_map.ignore})
    rules = (f"[[tensor]]\n{assignments(msgspec.to_builtins(rule))}" for rule in name_map.tensor)
    return "\n".join([head, *rules])


def apply_map(name_map: NameMap, source: Mapping[str, Entry]) -> Mapped:
    """Each tensor goes to the first rule that matches it, and keeps its name if none does."""
    mapped = Mapped()
    left = {name: tensor for name, tensor in source.items() if not name_map.ignores(name)}
    firsts, met = Wildcards(x.sources[0] for x in name_map.tensor if "*" in x.sources[0]), defaultdict(list)
    for name in left:
        for pattern, match in firsts.matches(name):
            met[pattern].append(match.groups())
    for rule in name_map.tensor:
        matches = list(_matches(rule, met[rule.sources[0]] if "*" in rule.sources[0] else [()], left))
        if not matches:
            mapped.unused.append(rule)
        for sources, targets in matches:
            if len(left.keys() & sources) < len(sources):
                raise InputError(f"a rule takes one of {', '.join(map(repr, sources))} twice")
            _apply_rule(rule, {name: left.pop(name) for name in sources}, targets, mapped)
    mapped.ruled.update(mapped.tensors)
    for name, tensor in left.items():
        _add(mapped, name, tensor, (name,))
    return mapped


def rearrange(rule: Rule, parts: list[LazyTensor]) -> list[LazyTensor]:
    whole = parts[0]
    if len(parts) > 1:
        whole = views.join(parts, _axis(rule, whole))
    results = [whole]
    if len(rule.targets) > 1:
        axis = _axis(rule, whole)
        sizes = rule.sizes or (whole.shape[axis] // len(rule.targets),) * len(rule.targets)
        if sum(sizes) != whole.shape[axis]:
            raise InputError(f"axis {axis} of {list(whole.shape)} does not split into {list(sizes)}")
        results = views.split(whole, axis, sizes)
    return [_reshape(_transpose(each, rule.transpose), rule.reshape) for each in results]


def _idle(rule: Rule, names: list[str]) -> str:
    """Blames the first of its sources that no name fits."""
    absent = (each for each in rule.sources if not any(map(wildcard(each).fullmatch, names)))
    pattern = next(absent, None)
    close = difflib.get_close_matches(pattern, names, n=1) if pattern and "*" not in pattern else []
    note = f"the map's rule for {pattern or rule.sources[0]!r} matches nothing"
    return f"{note}; did you mean {close[0]!r}?" if close else note


def _matches(
    rule: Rule, captures: Iterable[tuple[str, ...]], names: Mapping[str, Entry]
) -> Iterator[tuple[list[str], list[str]]]:
    for captured in captures:
        sources = [_fill(each, captured) for each in rule.sources]
        if all(name in names for name in sources):  # else its parts stay unmatched, and are reported so
            yield sources, [_fill(each, captured) for each in rule.targets]


def _fill(pattern: str, captured: tuple[str, ...]) -> str:
    literals = unwrapped(pattern).split("*")
    return "".join(literal + text for literal, text in zip(literals, (*captured, ""), strict=True))


def _apply_rule(rule: Rule, sources: Entries, targets: list[str], mapped: Mapped) -> None:
    origin = tuple(sources)
    if rule.only_renames:
        _add(mapped, targets[0], sources[origin[0]], origin)
        return
    parts = {name: part for name, part in sources.items() if isinstance(part, LazyTensor)}
    try:
        if len(parts) < len(sources):
            raise InputError("a digest can only be renamed; take digests of the target instead")
        results = rearrange(rule, list(parts.values()))
    except InputError as error:
        raise InputError(f"a rule does not fit {origin[0]!r}: {error}") from None
    for name, result in zip(targets, results, strict=True):
        _add(mapped, name, replace(result, shard=sources[origin[0]].shard), origin)
    if len(parts) > 1 and len(targets) == 1:
        mapped.fusions[targets[0]] = Fusion(rule, parts)


def _add(mapped: Mapped, name: str, tensor: Entry, origin: tuple[str, ...]) -> None:
    if name in mapped.tensors:
        raise InputError(f"it makes {name!r} from both {mapped.origins[name][0]!r} and {origin[0]!r}")
    mapped.tensors[name] = tensor
    mapped.origins[name] = origin


def _axis(rule: Rule, tensor: LazyTensor) -> int:
    if not -len(tensor.shape) <= rule.axis < len(tensor.shape):
        raise InputError(f"{list(tensor.shape)} has no axis {rule.axis}")
    return rule.axis % len(tensor.shape)


def _transpose(tensor: LazyTensor, axes: bool | tuple[int, ...]) -> LazyTensor:
    if isinstance(axes, bool):
        return views.transpose(tensor) if axes else tensor
    if sorted(axes) != list(range(len(tensor.shape))):
        raise InputError(f"{list(axes)} is not an order of the axes of {list(tensor.shape)}")
    return views.transpose(tensor, axes)


def _reshape(tensor: LazyTensor, shape: tuple[int, ...] | None) -> LazyTensor:
    if shape is None:
        return tensor
    rest = tensor.size // (abs(math.prod(shape)) or 1)
    resolved = tuple(rest if size == -1 else size for size in shape)
    if shape.count(-1) > 1 or math.prod(resolved) != tensor.size:
        raise InputError(f"{list(tensor.shape)} does not reshape to {list(shape)}")
    return views.reshape(tensor, resolved)
