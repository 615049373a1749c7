"""Which files of one folder make which model, and which of them a library would load."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from conformance.errors import InputError
from conformance.weights.reading.one_file import (
    EXPORT_SUFFIXES,
    SUFFIXES,
    USUAL_SUFFIXES,
    is_checkpoint,
    may_hold_tensors,
)
from conformance.weights.reading.ranks import stem_of_shard
from conformance.weights.reading.shards import parse_index

# The names that transformers, diffusers and PEFT give a model's file, and which model each is.
LIBRARY_STEMS = {
    "model": "model",
    "pytorch_model": "model",
    "diffusion_pytorch_model": "diffusion_pytorch_model",
    "adapter_model": "adapter_model",
}
_TEXT = (".json", ".jsonl", ".txt", ".md", ".py", ".yaml", ".yml", ".toml", ".jinja", ".csv", ".log")
_SHARD_NUMBER = re.compile(r"-\d{1,6}-of-\d{1,6}(?=\.)")


class SavedCopy(NamedTuple):
    """One model in one format: an index, a single file, or numbered shards."""

    stem: str
    variant: str  # such as fp16
    suffix: str
    form: str  # "single", "index" or "shards"


def models_in(files: list[Path]) -> tuple[dict[str, list[Path]], list[Path]]:
    """The files to read for each model, and those that may hold weights and are not read."""
    listed = set()
    found = {path: copy for path in files if (copy := _copy_of(path))}
    for path, copy in found.items():
        if copy.form == "index":
            with suppress(InputError):  # raised again if it is the one to read
                listed |= {shard for _, shard in parse_index(path)}
    models: dict[str, dict[SavedCopy, list[Path]]] = defaultdict(lambda: defaultdict(list))
    if any(map(may_hold_tensors, (path for path in found if found[path].suffix in USUAL_SUFFIXES))):
        found = {path: copy for path, copy in found.items() if copy.suffix not in EXPORT_SUFFIXES}
    for path, copy in found.items():
        # transformers takes model.safetensors, whatever an index says.
        if path.name not in listed or path.name == "model.safetensors":
            models[LIBRARY_STEMS.get(copy.stem.lower(), copy.stem)][copy].append(path)
    known = {path for copies in models.values() for paths in copies.values() for path in paths}
    others = [
        path for path in files if not (path in known or path.name in listed or path.suffix.lower() in _TEXT)
    ]
    chosen = {}
    for model, copies in models.items():
        best, *rest = sorted(copies, key=_precedence)
        if best.variant and (rivals := [each for each in rest if each.variant != best.variant]):
            names = f"{copies[best][0].name}, {copies[rivals[0]][0].name}"
            raise InputError(f"{files[0].parent}: holds {names}; name the one to read")
        chosen[model] = copies[best]
        others += [path for each in rest for path in copies[each]]
    return chosen, others


def _copy_of(path: Path) -> SavedCopy | None:
    name, numbered = _SHARD_NUMBER.subn("", path.name.replace("-OF-", "-of-"))
    stem, *words = name.split(".")
    is_index = "index" in map(str.lower, words) and path.suffix.lower() == ".json"
    suffixes = [word for word in words if f".{word.lower()}" in SUFFIXES]
    if not (bool(suffixes) if is_index else is_checkpoint(path)):
        return None
    if not is_index and (sharded := stem_of_shard(path)):
        return SavedCopy(sharded, "", ".pt", "shards")
    if not suffixes:  # `model.actor` is no variant of `model.critic`
        return SavedCopy(name, "", USUAL_SUFFIXES[-1], "single")
    marks = ("index", "json") if is_index else ()
    rest = [word for word in words if word not in suffixes and word.lower() not in marks]
    if stem.lower() not in LIBRARY_STEMS:  # then only what follows the suffix is a variant: `head.pt.bak`
        start = words.index(suffixes[-1])
        variant = [word for word in words[start:] if word in rest]
        stem, rest = ".".join([stem, *rest[: len(rest) - len(variant)]]), variant
    form = "index" if is_index else "shards" if numbered else "single"
    return SavedCopy(stem, ".".join(rest), f".{suffixes[-1].lower()}", form)


def _precedence(copy: SavedCopy) -> tuple[bool, int, bool, int]:
    """transformers looks for a single file before an index, and diffusers the other way round."""
    is_diffusers = copy.stem.lower() == "diffusion_pytorch_model"
    forms = ("index", "single", "shards") if is_diffusers else ("single", "index", "shards")
    is_usual = (copy.stem.lower() == "pytorch_model") == (copy.suffix == ".bin")
    return bool(copy.variant), SUFFIXES.index(copy.suffix), not is_usual, forms.index(copy.form)
