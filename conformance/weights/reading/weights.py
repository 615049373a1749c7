"""What every source of weights is opened into."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from conformance.frameworks.saved_layout import LowRank, SavedLayout
from conformance.frameworks.trees import Role
from conformance.results.text import some
from conformance.tensors.digests import Digest, Entries
from conformance.tensors.names import dotted
from conformance.tensors.tensor import Bounds

T = TypeVar("T")


class Part(NamedTuple):
    """One model of a checkpoint or a folder, or one thing beside them."""

    key: str = ""
    prefix: str = ""  # of its tensors' names: the key and a dot, or nothing
    optional: bool = False  # checked only if the other source has it too


@dataclass(frozen=True)
class Weights:
    tensors: Entries
    roles: dict[str, Role] = field(default_factory=dict)  # where the source says; most files do not
    notes: tuple[str, ...] = ()  # what the source holds besides, so that nothing is left out in silence
    parts: dict[str, Part] = field(default_factory=dict)  # by tensor; none if the source is one model
    locations: dict[str, Hashable] = field(default_factory=dict)  # equal for the same memory or file
    transient: frozenset[str] = frozenset()  # non-persistent buffers
    unread: dict[str, str] = field(default_factory=dict)  # files that may hold weights, each with the cause
    layouts: Callable[[], Iterable[SavedLayout]] = tuple
    layouts_once_merged: Callable[[Entries], Iterable[SavedLayout]] = lambda _: ()
    ties_head: bool | None = None  # what a config.json says of the output layer and the embedding
    is_complete: bool = False  # stored or keyed, so that a model that it lacks is missing
    left_out: tuple[str, ...] = ()  # keys and names that the source had, and that were not taken for weights
    is_early: bool = False  # a snapshot from when that went by names
    adapters: dict[str, LowRank] = field(default_factory=dict)  # by the name of LoRA's second factor
    bounds: dict[str, tuple[Bounds, ...]] = field(
        default_factory=dict
    )  # of what a merge has made, for each way

    @property
    def has_digests(self) -> bool:
        return any(isinstance(tensor, Digest) for tensor in self.tensors.values())

    def part(self, name: str) -> Part:
        return self.parts.get(name, Part())

    def keyed(self, name: str) -> str:
        """With its key on, if that came off."""
        part = self.part(name)
        return name if part.prefix else dotted(part.key, name)

    def renamed(self, names: Mapping[str, str]) -> "Weights":
        """Only the tensors that `names` lists."""

        def moved(table: Mapping[str, T]) -> dict[str, T]:
            return {names[name]: value for name, value in table.items() if name in names}

        return replace(
            self,
            tensors=moved(self.tensors),
            roles=moved(self.roles),
            parts=moved(self.parts),
            locations=moved(self.locations),
            adapters=moved(self.adapters),
            bounds=moved(self.bounds),
            transient=frozenset(names[name] for name in self.transient & names.keys()),
        )

    def without(self, names: Iterable[str]) -> "Weights":
        dropped = set(names)
        return self.renamed({name: name for name in self.tensors if name not in dropped}) if dropped else self

    def persistent(self) -> "Weights":
        return self.without(self.transient)

    def noting(self, why: str, names: Iterable[str]) -> "Weights":
        listed = some(dict.fromkeys(names), 8)
        return replace(self, notes=(*self.notes, f"{why}: {listed}")) if listed else self
