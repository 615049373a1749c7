"""What every source of weights is opened into, and how messages speak of one."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

from conformance.errors import InputError
from conformance.results.text import some
from conformance.tensors.digests import Entry
from conformance.tensors.tensor import LazyTensor

Entries = dict[str, Entry]
Role = Literal["trainable", "frozen", "buffer"]
T = TypeVar("T")


class NeedsGradient(LazyTensor):
    """In a PyTorch file, a tensor that requires a gradient."""


class Parameter(LazyTensor):
    """In a PyTorch file, a `Parameter`."""


class Part(NamedTuple):
    """One model of a checkpoint or a folder, or one thing beside them."""

    key: str = ""
    prefix: str = ""  # of its tensors' names: the key and a dot, or nothing
    optional: bool = False  # checked only if the other source has it too


class Conversion(NamedTuple):
    """Tensors that a library rearranges when it saves them."""

    inputs: tuple[str, ...]
    outputs: Callable[[Entries], Entries]
    saved: tuple[str, ...]


class Layout(NamedTuple):
    """How a library saves a live model."""

    renames: dict[str, str]  # from the saved name to the live one
    unsaved: frozenset[str] = frozenset()
    conversions: tuple[Conversion, ...] = ()
    adapter: str = ""  # if it is the layout of one of PEFT's adapters alone


@dataclass(frozen=True)
class Weights:
    tensors: Entries
    roles: dict[str, Role] = field(default_factory=dict)  # where the source says; most files do not
    notes: tuple[str, ...] = ()  # what the source holds besides, so that nothing is left out in silence
    parts: dict[str, Part] = field(default_factory=dict)  # by tensor; none if the source is one model
    places: dict[str, Hashable] = field(default_factory=dict)  # equal for the same memory, or the same file
    transient: frozenset[str] = frozenset()  # non-persistent buffers
    unread: dict[str, str] = field(default_factory=dict)  # files that may hold weights, each with the cause
    layouts: Callable[[], Iterable[Layout]] = tuple
    ties_head: bool | None = None  # what a config.json says of the output layer and the embedding
    is_complete: bool = False  # stored or keyed, so that a model that it lacks is missing
    left_out: tuple[str, ...] = ()  # keys and names that the source had, and that were not taken for weights
    is_early: bool = False  # a snapshot from when that went by names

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
            places=moved(self.places),
            transient=frozenset(names[name] for name in self.transient & names.keys()),
        )

    def without(self, names: Iterable[str]) -> "Weights":
        dropped = set(names)
        return self.renamed({name: name for name in self.tensors if name not in dropped}) if dropped else self

    def noting(self, why: str, names: Iterable[str]) -> "Weights":
        listed = some(dict.fromkeys(names), 8)
        return replace(self, notes=(*self.notes, f"{why}: {listed}")) if listed else self


def dotted(*keys: str) -> str:
    return ".".join(filter(None, keys))


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Puts a file's name on errors from code that does not know it."""
    try:
        yield
    except InputError as error:
        message = " ".join(str(error).splitlines())
        raise InputError(message if message.startswith(str(file)) else f"{file}: {message}") from None
