"""Works out which tokens of a batch a step predicts, and where its packed documents start."""

import re
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np

from conformance.frameworks.trial import Outcome, Path, Survey
from conformance.steps.verifying.layout import Arrays, is_label, is_time_first, name_of, sequences
from conformance.tensors.tensor import Array

_POSITIONS = re.compile(r"pos(ition)?s?(_ids)?$")
_DOCUMENTS = re.compile(r"(doc|document|segment|seq|sequence)_?(ids?|idx)$")
_LENGTHS = re.compile(r"(doc|document|seq|sequence)_?len(gth)?s$")


class Predicted(NamedTuple):
    """The tokens of one micro-batch."""

    part: Arrays  # with rows first
    path: Path
    valid: Array  # the positions that predict the next token
    is_transposed: bool = False


def predicted(parts: list[Arrays], survey: Survey, outcome: Outcome) -> list[Predicted]:
    """The step's own loss tells: by its labels, by the logits that it picks, or by those that it raises."""
    if parts and all(map(is_time_first, parts)):
        turned = [{path: x.T for path, x in sequences(part).items()} for part in parts]
        firsts = [(part, next(iter(part))) for part in turned]
        return [Predicted(part, path, np.ones(part[path].shape, bool), True) for part, path in firsts]
    favoured: dict[str | None, list[Array]] = defaultdict(list)
    for tap in reversed(outcome.taps):
        favoured[tap.module][:0] = tap.favoured
    found = (_matching(parts, each) for each in (survey.labels, survey.picked, *favoured.values()) if each)
    return next(filter(None, found), None) or _shifted(parts, has_labels=bool(survey.labels))


def _matching(parts: list[Arrays], targets: list[Array]) -> list[Predicted]:
    """The array whose next tokens the targets are."""
    flat = np.concatenate([each.ravel() for each in targets])
    for paths, short in product(zip(*map(sequences, parts), strict=False), (0, 1)):
        found, start = [], 0
        for part, path in zip(parts, paths, strict=True):
            rows, length = part[path].shape
            own = flat[start : (start := start + rows * (length - short))]
            if start <= len(flat) and (valid := _follows(part[path], own.reshape(rows, -1))) is not None:
                found.append(Predicted(part, path, valid))
        if len(found) == len(parts):
            return found
    return []


def _shifted(parts: list[Arrays], *, has_labels: bool) -> list[Predicted]:
    """An array that lies a token behind another. An encoder-decoder makes its own of the labels."""
    found = []
    for part in parts:
        own = sequences(part)
        pairs = [(at, _follows(x, y)) for at, x in own.items() for y in own.values() if x.shape == y.shape]
        pairs += [(at, y >= 0) for at, y in own.items() if is_label(at) and has_labels]
        found += [Predicted(part, path, valid) for path, valid in pairs if valid is not None][:1]
    return found if len(found) == len(parts) else []


def _follows(tokens: Array, targets: Array) -> Array | None:
    """Where each target is the next token; None if any is not. Ignored labels may have been clamped to 0."""
    ahead = targets[:, : tokens.shape[1] - 1]
    valid = (ahead > 0) | ((ahead == 0) & (tokens[:, 1:] == 0))
    if len(np.unique(ahead[valid])) < 2 or (ahead != tokens[:, 1:])[valid].any():
        return None
    return np.pad(valid, ((0, 0), (0, 1)))


def documents(part: Arrays, shape: tuple[int, ...]) -> Array | None:
    """Each position's document, counted from 0 in each row."""
    places = np.arange(shape[0] * shape[1]).reshape(shape)
    for path, array in part.items():
        name = name_of(path)
        if array.dtype.kind not in "iu":
            continue
        if array.shape == shape and _POSITIONS.match(name):
            starts = array[:, 1:] <= array[:, :-1]
        elif array.shape == shape and (_DOCUMENTS.match(name) or ("mask" in name and array.max() > 1)):
            starts = array[:, 1:] != array[:, :-1]
        elif name.startswith("cu_seq") and array.ndim == 1:
            starts = np.isin(places, array)[:, 1:]
        elif _LENGTHS.match(name) and array.ndim == 2 and len(array) == shape[0]:
            starts = np.isin(places, places[:, :1] + array.clip(0).cumsum(1))[:, 1:]
        elif _LENGTHS.match(name) and array.ndim == 1 and array.sum() == places.size:
            starts = np.isin(places, array.cumsum())[:, 1:]
        else:
            continue
        return np.pad(starts.cumsum(1), ((0, 0), (1, 0)))
    return None
