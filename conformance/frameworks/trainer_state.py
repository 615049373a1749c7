"""What of a library's trainer is the state of the run, and what is only its machinery."""

import functools
import inspect
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from conformance.frameworks import objects
from conformance.frameworks.resumable import View
from conformance.frameworks.trees import is_stateful

_MACHINERY = {
    "Accelerator",
    "LightningDataModule",
    "Trainer",
    "TrainerControl",
    "TrainerState",
    "TrainingArguments",
}


def view(trainer: Any, callbacks: Iterable[object], machinery: Collection[str] = (), **parts: object) -> View:
    bases = (base for base in type(trainer).__mro__ if objects.is_installed(base))
    theirs = set().union(*(_attributes_in(base.__module__) for base in bases))
    own = {name: held for name, held in vars(trainer).items() if name not in theirs}
    return View(
        parts | {"trainer": SimpleNamespace(**own), "callbacks": _by_name(callbacks)}, _is_outside, machinery
    )


def _is_outside(value: object) -> bool:
    """Data is judged by the batches that the steps get. The metrics of torchmetrics are logs."""
    kind: Any = type(value)
    return _is_outside_kind(kind)


@functools.lru_cache(1024)
def _is_outside_kind(kind: type) -> bool:
    return issubclass(kind, DataLoader | Dataset | Sampler) or any(
        (base.__name__ in _MACHINERY and objects.is_installed(base))
        or base.__module__.startswith("torchmetrics.")
        for base in kind.__mro__
    )


@functools.cache
def _attributes_in(module: str) -> set[str]:
    """The attributes that the library sets, as against those of the user's subclass."""
    names = re.findall(r"self\.(\w+)", inspect.getsource(sys.modules[module]))
    helpers = re.compile(rf"{module.partition('.')[0]}\..*\b(connectors|loops)\.")  # Lightning's set some too
    for helper in filter(helpers.match, list(sys.modules)):
        names += re.findall(r"trainer\.(\w+) =", inspect.getsource(sys.modules[helper]))
    return set(names)


def _by_name(callbacks: Iterable[object]) -> dict[str, object]:
    """Not by position, which a resume may change."""
    seen, found = Counter[str](), {}
    for callback in filter(objects.attributes, callbacks):
        name = type(callback).__name__.removesuffix("Callback") or "Callback"
        seen[name] += 1
        # A user's state_dict() is part of the save, so to call it might disturb a run that never saves.
        is_read = objects.is_installed(type(callback)) or not is_stateful(callback)
        state = callback if is_read else SimpleNamespace(**objects.readable(callback))
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = state
    return found
