"""A PyTorch DataLoader draws a seed for its workers at each pass, even if it has no workers to use it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def watched() -> Iterator[set[str]]:
    """Yields a set that names the global generator afterwards, if such seeds are all that it gave."""
    drawn_in_vain: set[str] = set()
    if (torch := sys.modules.get("torch")) is None:
        yield drawn_in_vain
        return
    loader_class, twin = torch.utils.data.DataLoader, torch.Generator().set_state(torch.get_rng_state())
    begin_pass = loader_class.__iter__

    def mirrored(loader: Any) -> Any:
        if loader.num_workers == 0 and loader.generator is None:
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=twin)
        return begin_pass(loader)

    loader_class.__iter__ = mirrored
    try:
        yield drawn_in_vain
    finally:
        loader_class.__iter__ = begin_pass
    if twin.get_state().equal(torch.get_rng_state()):
        drawn_in_vain.add("global torch")
