"""What it takes to run a library's trainer on given batches: a copy of it, a stand-in loader, and quiet."""

import io
import logging
import tempfile
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader, Dataset

from conformance.errors import InputError
from conformance.frameworks import objects, random_state, restoring
from conformance.frameworks.loop import BATCHES
from conformance.tensors.arrays import is_instance

_LONG = 1000  # a longer collection is data, and not worth a search
_DATA = (
    ("datasets", "Dataset"),
    ("datasets", "IterableDataset"),
    ("transformers.processing_utils", "ProcessorMixin"),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
)


@dataclass(eq=False)
class Feed:
    """Stands in for a loader, with what schedules are computed from."""

    length: int | None
    dataset: Any
    batch_size: int | None
    steps: Iterable[Iterable[Any]] = ()

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the loader has no length")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        """An epoch begins with a new step, so its last step may be cut short, as in the real training."""
        return islice(chain.from_iterable(self.steps), self.length)


def feed_like(loader: Any) -> Feed:
    try:
        length = len(loader)
    except (TypeError, NotImplementedError):
        length = None
    return Feed(length, getattr(loader, "dataset", None), getattr(loader, "batch_size", None))


def as_loader(batches: Any) -> Any:
    """One that can be gone through many times, and that a trainer can skip ahead in."""
    if isinstance(batches, list | tuple):
        micro_batches: Any = batches
        return DataLoader(micro_batches, collate_fn=itemgetter(0), generator=torch.Generator())
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | str | types.GeneratorType):
        raise InputError(f"batches is a {type(batches).__name__}; give a list of batches, or a loader")
    return batches


def first_steps(micro_batches: Iterable[Any], accumulated: int, length: int | None) -> list[list[Any]]:
    """Whole steps only: a trainer would fill a short one up from the next."""
    if not isinstance(micro_batches, Iterable) and not hasattr(micro_batches, "__getitem__"):
        raise InputError(f"batches must be iterable, and {type(micro_batches).__name__} is not")
    size = min(accumulated, length or accumulated)
    drawn = list(islice(micro_batches, size * BATCHES))
    if len(drawn) < size:
        raise InputError(f"the data gave {len(drawn)} micro-batches, and one optimizer step takes {size}")
    return [drawn[start : start + size] for start in range(0, len(drawn) - size + 1, size)]


@contextmanager
def undone(*roots: object) -> Iterator[None]:
    """As `put_back`, and with the global generators."""
    with random_state.preserved(), put_back(*roots):
        yield


@contextmanager
def put_back(*roots: object) -> Iterator[None]:
    """Puts back the generators, attributes and lists in the roots, which drawing batches changes."""
    with ExitStack() as stack:
        for held in list(_reachable(roots, lambda _: False)):
            if (state := random_state.own_state(held)) is not None:
                stack.callback(random_state.set_own_state, held, state)
            elif isinstance(held, list) and (undo := restoring.of_contents(held)):
                stack.callback(undo)
            elif hasattr(held, "__dict__") and not objects.is_closed(held, ""):
                stack.callback(_set_attributes, vars(held), dict(vars(held)))
            if isinstance(held, DataLoader):
                held._iterator = None  # persistent workers have generators of their own
        yield


def _set_attributes(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in attributes.keys() - saved.keys():
        del attributes[name]
    attributes.update(saved)


def copied(root: Any, shared: Iterable[object], replaced: Iterable[tuple[object, object]] = ()) -> Any:
    """A deep copy, which shares datasets, loaders and tokenizers too."""
    memo: dict[int, Any] = {id(each): each for each in shared}
    memo |= {id(old): new for old, new in replaced if old is not None}
    by_attributes = []
    for held in list(_reachable([root], lambda each: id(each) in memo or _is_data(each))):
        if id(held) in memo:
            continue
        if _is_data(held):
            memo[id(held)] = held
        elif isinstance(held, torch.Tensor) and not held.is_leaf:  # such as the last loss; deepcopy refuses
            memo[id(held)] = held.detach().clone()
        elif isinstance(held, torch.optim.Optimizer) or is_instance(held, "accelerate", "Accelerator"):
            # Left to deepcopy, the first loses a subclass's attributes, and the second returns itself.
            memo[id(held)] = object.__new__(type(held))
            by_attributes.append(held)
    try:
        for held in by_attributes:
            attributes = dict(vars(held))
            if isinstance(attributes.get("step"), types.FunctionType):
                del attributes["step"]  # a scheduler's wrapper, which would step the original
            vars(memo[id(held)]).update(deepcopy(attributes, memo))
        return deepcopy(root, memo)
    except (TypeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"the trainer, its model or a callback cannot be copied: {cause}") from error


def data_in(*roots: object) -> list[object]:
    """What every copy of the roots shares."""
    return list(filter(_is_data, _reachable(roots, _is_data)))


def _is_data(value: object) -> bool:
    return isinstance(value, Dataset | DataLoader) or any(is_instance(value, *kind) for kind in _DATA)


def _reachable(roots: Iterable[object], is_end: Callable[[object], bool]) -> Iterator[Any]:
    seen, waiting = set(), list(roots)
    while waiting:
        value = waiting.pop()
        if objects.is_plain(value) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if not is_end(value):
            waiting += _held_by(value)


def _held_by(value: Any) -> Iterable[object]:
    if isinstance(value, dict | list | tuple):
        return () if len(value) > _LONG else value.values() if isinstance(value, Mapping) else value
    if (carried := objects.captured(value)) is not None:
        return carried.values()
    is_end = isinstance(value, torch.Tensor) or objects.is_closed(value, "")
    return () if is_end else objects.attributes(value).values()


@contextmanager
def quietly() -> Iterator[str]:
    """Yields a folder for whatever the user's callbacks write beside the trainer's output."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.WARNING, logging.root.manager.disable))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(redirect_stdout(io.StringIO()))
        yield stack.enter_context(tempfile.TemporaryDirectory())


def before(owner: object, method: str, first: Callable[..., object]) -> AbstractContextManager[object]:
    """Precedes each call of the method with `first(*arguments)`."""
    real = getattr(owner, method)

    def preceded(*arguments: Any, **keywords: Any) -> Any:
        first(*arguments, **keywords)
        return real(*arguments, **keywords)

    return patch.object(owner, method, preceded)


def after(owner: object, method: str, then: Callable[..., object]) -> AbstractContextManager[object]:
    """Follows each call of the method with `then(result, *arguments)`."""
    real = getattr(owner, method)

    def followed(*arguments: Any, **keywords: Any) -> Any:
        result = real(*arguments, **keywords)
        then(result, *arguments, **keywords)
        return result

    return patch.object(owner, method, followed)


def total(losses: list[torch.Tensor]) -> float | None:
    """In Python's floats, as a sum in the losses' own format would round."""
    return sum(loss.sum().item() for loss in losses) if losses else None


def nothing(*_: object, **__: object) -> None:
    pass
