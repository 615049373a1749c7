"""Which arrays of a run are one, and which have to stay apart. Equal values show neither."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from conformance import frameworks
from conformance.frameworks import objects
from conformance.frameworks.resumable import View
from conformance.frameworks.trees import Leaf
from conformance.results.text import some
from conformance.tensors.arrays import is_instance
from conformance.weights.resume.run_tree import run_arrays

UNTIED = "tied weights come back untied"


class Location(NamedTuple):
    memory: Hashable  # None if it cannot be written to
    identity: int | None  # of a tensor that gathers a gradient: two of those on one memory are not tied
    is_parameter: bool = False
    in_optimizer: bool = False  # an optimizer's reference to what it updates


Layout = dict[str, Location]


def layout_of(run: View) -> Layout:
    arrays = list(run_arrays(run))  # all alive at once, so that no address is used again
    return {leaf.name: _location(leaf) for leaf in arrays}


def _location(leaf: Leaf) -> Location:
    value = leaf.value
    if not is_instance(value, "torch", "Tensor"):
        is_open = isinstance(value, np.ndarray) and value.size and value.flags.writeable
        return Location(("cpu", value.ctypes.data) if is_open else None, None)
    if objects.is_lazy(value):
        return Location(None, id(value), True)
    identity = id(value) if value.requires_grad and value.is_leaf else None
    in_optimizer = is_instance(leaf.owner, "torch.optim", "Optimizer") and "params." in leaf.name
    is_parameter = is_instance(value, "torch.nn", "Parameter")
    return Location(frameworks.torch.memory.address(value), identity, is_parameter, in_optimizer)


def changed_ties(
    wanted: Sequence[Layout], got: Sequence[Layout], moves: Callable[[str], bool]
) -> dict[str, list[str]]:
    """The names that each diagnosis is about. Each run has a layout at the checkpoint and one at the end."""
    where = wanted[-1]
    apart = [pair for pair in _parted(wanted, got) if where[pair[0]].is_parameter or any(map(moves, pair))]
    untied = [pair for pair in apart if not where[pair[1]].in_optimizer]
    dropped = [pair for pair in apart if where[pair[1]].in_optimizer]
    joined = [
        pair for pair in _parted(got, wanted) if any(map(moves, pair)) and not where[pair[1]].in_optimizer
    ]
    causes = {
        f"{UNTIED}: {_listed(untied)}": untied,
        f"loaded state shares memory within the run: {_listed(joined)}": joined,
        f"the optimizer no longer holds {some(name for name, _ in dropped)}, as after assign=True": dropped,
    }
    return {cause: [name for name, _ in pairs] for cause, pairs in causes.items() if pairs}


def _listed(pairs: list[tuple[str, str]]) -> str:
    return some(f"{first} with {second}" for first, second in pairs)


def _parted(together: Sequence[Layout], other: Sequence[Layout]) -> list[tuple[str, str]]:
    """Pairs that are one throughout the first run, and end as two in the other."""
    pairs = (pair for key in (0, 1) for pair in _parted_by(key, together, other[-1]))
    return list(dict.fromkeys(pairs))


def _parted_by(key: int, together: Sequence[Layout], other: Layout) -> Iterator[tuple[str, str]]:
    firsts: dict[Hashable, str] = {}
    for name in together[-1]:
        places = tuple(layout[name][key] if name in layout else None for layout in together)
        if None not in places and name in other:
            first = firsts.setdefault(places, name)
            if other[first][key] != other[name][key]:
                yield first, name
