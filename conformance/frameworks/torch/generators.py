"""PyTorch's global random generators."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from conformance.frameworks.random_state import Accessors, PendingSeed
from conformance.frameworks.torch import devices
from conformance.tensors.tensor import Array, LazyTensor


def accessors() -> Accessors:
    """The CPU's comes last, since its seed tells whether a pending one has been replaced."""
    found: Accessors = {
        f"torch.{kind}": (partial(_get_all, module), partial(_set_all, module))
        for kind, module in devices.accelerators().items()
        if hasattr(module, "get_rng_state")
    }
    return found | {"torch": (torch.get_rng_state, torch.set_rng_state)}


def _get_all(module: Any) -> list[torch.Tensor] | PendingSeed:
    """Reading a state would start the device. Until then it waits with the seed that the CPU was given."""
    if not devices.is_started(module):
        return PendingSeed(torch.initial_seed())
    return [module.get_rng_state(index) for index in range(module.device_count())]


def _set_all(module: Any, states: list[torch.Tensor] | PendingSeed) -> None:
    if not isinstance(states, PendingSeed):
        for index, state in enumerate(states):
            module.set_rng_state(state, index)
    elif hasattr(module, "manual_seed_all") and states != _get_all(module):
        module.manual_seed_all(states.seed)


def is_global(generator: object) -> bool:
    of_devices = (getattr(module, "default_generators", ()) for module in devices.accelerators().values())
    return any(generator is each for owned in ([torch.default_generator], *of_devices) for each in owned)


def states_on(used: Iterable[torch.device]) -> dict[str, torch.Tensor]:
    """Of the CPU and of these devices, under the names that a recording stores."""
    own = {name: module.get_rng_state(index) for name, module, index in _generators_on(used)}
    return {"torch": torch.get_rng_state(), **own}


def set_stored_states(stored: Mapping[str, LazyTensor], model: object) -> None:
    """A state means nothing to another device than the one that it came from."""

    def state(array: Array) -> torch.Tensor:
        return torch.tensor(array, device="cpu")

    if "torch" in stored:
        torch.set_rng_state(state(stored["torch"].load()))
    params = model.parameters() if isinstance(model, torch.nn.Module) else ()
    for name, module, index in _generators_on(each.device for each in params):
        if name in stored:
            module.set_rng_state(state(stored[name].load()), index)


def _generators_on(used: Iterable[torch.device]) -> Iterator[tuple[str, Any, int]]:
    for device in sorted(set(used), key=str):
        if device.type != "cpu" and hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
            yield f"torch.{device}", module, device.index or 0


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
