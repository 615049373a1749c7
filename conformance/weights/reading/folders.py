"""Reads a checkpoint that is a folder: the model that its library would load, and the weights beside it."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from conformance.errors import InputError, blaming
from conformance.frameworks.trees import Role
from conformance.tensors.formats.flax_files import ORBAX_METADATA, read_orbax
from conformance.tensors.formats.safetensors_file import MAX_HEADER_BYTES
from conformance.tensors.formats.torch_distributed import METADATA, read_distributed
from conformance.tensors.names import dotted
from conformance.weights.reading.logs import is_descriptive, is_log, looks_like_weights
from conformance.weights.reading.model_files import LIBRARY_STEMS, models_in
from conformance.weights.reading.one_file import SUFFIXES, is_checkpoint, located, may_hold_tensors, read_file
from conformance.weights.reading.shards import NUMBERED, merged, read_files
from conformance.weights.reading.state_dicts import from_tree
from conformance.weights.reading.weights import Part, Weights

MAX_DEPTH = 3  # of subfolders
MAX_MODELS = 64  # in one folder; more are a data set
# What Trainer and Accelerate write. These hold no weights, so they are excused if they do not open.
_TRAINING_FILES = re.compile(r"(optimizer|scheduler|sampler|training_args|dl_state_dict)(_\d+)?")
_ORBAX_STEP = "_CHECKPOINT_METADATA"
# Folders that are one checkpoint, by the file that marks each.
_STORES = {METADATA: read_distributed, ORBAX_METADATA: read_orbax}


def read_path(path: Path) -> Weights:
    try:
        return _read_folder(path) if path.is_dir() else _read_one(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except MemoryError:
        raise InputError(f"{path}: out of memory while opening it") from None


def _read_one(path: Path) -> Weights:
    if path.name in _STORES:
        return _read_folder(path.parent)
    return read_files([path]) if path.suffix.lower() == ".json" else read_file(path)


def _read_folder(folder: Path) -> Weights:
    weights = _read(folder, 0)
    if not weights.tensors:
        if weights.unread:
            raise InputError(next(iter(weights.unread.values())))
        cause = f"{folder}: no weights in this folder; looked for {', '.join(SUFFIXES)}"
        raise InputError("; ".join([cause, *weights.notes]))
    return weights.noting("could not be read", weights.unread)


def _read(folder: Path, depth: int) -> Weights:
    for mark, read in _STORES.items():
        if (folder / mark).is_file():
            with blaming(folder):
                return located(from_tree(read(folder)), folder / mark)
    if any(folder.glob(_ORBAX_STEP)) or any(folder.glob(f"[0-9]*/{_ORBAX_STEP}")):
        items = [*folder.glob(f"*/{ORBAX_METADATA}"), *folder.glob(f"*/*/{ORBAX_METADATA}")]
        if len(items) == 1 and not any(map(is_checkpoint, folder.iterdir())):  # its key would say nothing
            return _read(items[0].parent, depth)
    if any(folder.glob("*.distcp")):
        raise InputError(f"{folder}: a distributed checkpoint without its {METADATA}, which is written last")
    return _read_files(folder, depth)


def _read_files(folder: Path, depth: int) -> Weights:
    # Hidden files are other programs' litter: macOS's ._model.safetensors, a save in progress.
    everything = sorted(folder.iterdir())
    paths = [path for path in everything if not path.name.startswith(".")]
    hidden = [x for x in everything if x.name.startswith(".") and (x.is_dir() or is_checkpoint(x))]
    files = [path for path in paths if not path.is_dir()]
    config = _config(folder)
    models, copies = models_in(files)
    if (named := folder / str(config.get("transformers_weights"))) in files:
        copies = [path for path in copies + models.get("model", []) if path != named]
        models = {key: each for key, each in models.items() if named not in each} | {"model": [named]}
    main = _main(models, is_top=not depth)
    own = [path for key in main for path in models.pop(key)]
    is_merged = not any(path.suffix.lower() == ".json" for path in own)
    found = [read_files(each) for each in ([own] if is_merged else main.values()) if each]
    if len(main) == 1 and (stem := next(iter(main))) not in LIBRARY_STEMS:  # as `actor.pt` is, even alone
        found[0] = replace(found[0], parts=dict.fromkeys(found[0].tensors, Part(stem)) | found[0].parts)
    if len(models) > MAX_MODELS:
        found += [_unread(key, f"{folder}: holds {len(models):,} files of arrays") for key in models]
    else:
        found += [_beside(key, each, found[:1]) for key, each in models.items()]
    subfolders = [path for path in paths if path.is_dir()]
    apart = list(filter(_is_training_checkpoint, subfolders))
    found += [_subfolder(path, depth + 1) for path in subfolders if path not in apart]
    weights = merged(folder, found).noting("not read", (path.name for path in copies + apart + hidden))
    return replace(weights, ties_head=_ties_head(config))


def _main(models: dict[str, list[Path]], *, is_top: bool) -> dict[str, list[Path]]:
    """The models whose tensors go by their own names."""
    tests = (
        lambda key, first: key in LIBRARY_STEMS,
        lambda key, first: first.suffix.lower() == ".json" or NUMBERED.fullmatch(first.name),
    )
    for test in tests:
        if main := {key: paths for key, paths in models.items() if test(key, paths[0])}:
            return main
    main = {key: paths for key, paths in models.items() if paths[0].suffix.lower() == ".safetensors"}
    if main and (is_top or len(models) == 1):  # shards, unless they are models that have the same names
        names = [name for paths in main.values() if len(main) > 1 for name in read_file(paths[0]).tensors]
        return main if len(names) == len(set(names)) else {}
    main = {key: paths for key, paths in models.items() if not _TRAINING_FILES.fullmatch(key)}
    return main if len(main) == 1 and (is_top or may_hold_tensors(next(iter(main.values()))[0])) else {}


def _beside(key: str, paths: list[Path], main: list[Weights]) -> Weights:
    """A file beside the model, sorted as the keys of a checkpoint are."""
    nothing = Weights({})
    try:
        weights = read_files(paths)
    except InputError as error:
        if may_hold_tensors(paths[0]) and not _TRAINING_FILES.fullmatch(key):
            return _unread(key, str(error))
        return nothing.noting("not read", [paths[0].name])
    if not weights.tensors:
        return nothing.noting("holds no weights", [paths[0].name])
    shapes = {dotted(key, name): tensor.shape for name, tensor in weights.tensors.items()}
    layers = [
        name for name in weights.tensors if ("." in name or "weight" in name) and not is_descriptive(name)
    ]
    if not (layers or looks_like_weights(shapes, main[0].tensors if main else shapes)):
        logs = [name for name, x in weights.tensors.items() if is_log(dotted(key, name), x.shape)]
        roles: dict[str, Role] = dict.fromkeys(weights.tensors, "buffer")
        weights = replace(
            weights, roles=roles | weights.roles, parts=dict.fromkeys(roles, Part(optional=True))
        )
        weights = weights.without(logs).noting("left out as training state", (name or key for name in logs))
    return _under(key, paths[0].name, weights)


def _is_training_checkpoint(folder: Path) -> bool:
    """Trainer leaves its earlier checkpoints in subfolders, and DeepSpeed its optimizer."""
    return any(folder.glob("trainer_state.json")) or folder.name.startswith("global_step")


def _subfolder(folder: Path, depth: int) -> Weights:
    if depth > MAX_DEPTH:
        holds_any = any(map(is_checkpoint, folder.rglob("*")))
        cause = f"{folder}: more than {MAX_DEPTH} folders deep"
        return _unread(folder.name, cause) if holds_any else Weights({})
    try:
        return _under(folder.name, f"{folder.name}/", _read(folder, depth))
    except InputError as error:
        return _unread(folder.name, str(error))
    except OSError as error:
        return _unread(folder.name, f"{folder}: {error.strerror}")


def _unread(key: str, cause: str) -> Weights:
    return Weights({}, unread={key: cause})


def _under(key: str, file: str, weights: Weights) -> Weights:
    def moved(part: Part) -> Part:
        return Part(dotted(key, part.key if part.prefix else ""), f"{key}.{part.prefix}", part.optional)

    def shard(inner: str) -> str:
        return file + inner if file.endswith("/") else inner or file

    return replace(
        weights,
        tensors={name: replace(x, shard=shard(x.shard)) for name, x in weights.tensors.items()},
        parts={name: moved(weights.part(name)) for name in weights.tensors},
        notes=tuple(f"{file}: {note}" for note in weights.notes),
        left_out=tuple(dotted(key, inner) for inner in weights.left_out),
        unread={dotted(key, inner): cause for inner, cause in weights.unread.items()},
    ).renamed({name: dotted(key, name) for name in weights.tensors})


def _config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= MAX_HEADER_BYTES:
            return config if isinstance(config := json.loads(path.read_bytes()), dict) else {}
    return {}


def _ties_head(config: dict[str, Any]) -> bool | None:
    """A model of several parts may say it in the config of any."""
    configs = [config, *(each for each in config.values() if isinstance(each, dict))]
    stated = [each["tie_word_embeddings"] for each in configs if "tie_word_embeddings" in each]
    return any(stated) if stated else None
