"""PyTorch's global random generators."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from conformance.frameworks.random_state import Accessors
from conformance.tensors.tensor import Array


def accessors() -> Accessors:
    found: Accessors = {"torch": (torch.get_rng_state, torch.set_rng_state)}
    if torch.cuda.is_initialized():
        found["torch.cuda"] = (torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)
    return found


def is_global(generator: object) -> bool:
    return generator is torch.default_generator


def set_stored_state(state: Array) -> None:
    torch.set_rng_state(torch.tensor(state))


@contextmanager
def watching_loaders() -> Iterator[set[str]]:
    """A DataLoader draws a seed for its workers at each pass, even if it has no workers to use it.

    Yields a set that names the global generator afterwards, if such seeds are all that it gave.
    """
    drawn_in_vain: set[str] = set()
    twin, begin_pass = torch.Generator().set_state(torch.get_rng_state()), DataLoader.__iter__

    def mirrored(loader: DataLoader[Any]) -> object:
        if loader.num_workers == 0 and loader.generator is None:
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=twin)
        return begin_pass(loader)

    with patch.object(DataLoader, "__iter__", mirrored):
        yield drawn_in_vain
    if twin.get_state().equal(torch.get_rng_state()):
        drawn_in_vain.add("global torch")
