"""Finds the weights in a module, a pytree or a whole training checkpoint."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks.gathering import gathered_on_demand
from conformance.frameworks.saved_layout import LowRank, SavedLayout
from conformance.frameworks.trees import Leaf, Role, array_leaves, leaves
from conformance.tensors.arrays import is_array, is_instance
from conformance.tensors.digests import Entries
from conformance.tensors.formats.unread import Unread
from conformance.tensors.names import ABSOLUTE_PATH, dotted, unwrapped
from conformance.tensors.tensor import MAX_TENSORS, LazyTensor, Shape
from conformance.weights.reading.checkpoints import (
    MODEL_KEYS,
    CheckpointItem,
    is_record,
    items_of,
    shape_of,
    shapes_in,
)
from conformance.weights.reading.logs import is_log, is_matrix, is_measure, looks_like_weights
from conformance.weights.reading.weights import Part, Weights

# An average has its model's structure, so only its key tells which of the two a live model stands for.
_AVERAGE = re.compile(r"(^|[._])(ema|swa|avg|averaged?)([._]|$)", re.IGNORECASE)
_RANDOM_STREAM = re.compile(r"(seed_generator_state|(^|\.)rngs\.(\w+\.)?(count|key))$")  # Keras's, and NNX's


def from_tree(tree: object) -> Weights:
    items = _settled(items_of(tree))
    parts = _parts(items)
    weights = Weights({}, is_complete=any(part.key and not part.prefix for part in parts.values()))
    left_out = [item.key for item in items if item.kind in ("state", "record")]
    opaque, unread, passing, transient = list[str](), list[str](), [], set()
    adapted = {item.key for item in items if _has_lora(item.value)}
    for item in items:
        if item.kind in ("state", "record"):
            continue
        part = parts.get(item.key, Part(item.key, f"{item.key}."))
        for leaf in leaves(item.value):
            name = dotted(part.prefix[:-1], leaf.name)
            if leaf.transient and is_instance(leaf.value, "torch", "Tensor"):
                with suppress(InputError):  # a cache may have a dtype that weights cannot
                    values = frameworks.torch.memory.values_or_nan(leaf.value)
                    _add(weights, name, leaf._replace(value=values), part, tree)
                    transient.add(name)
            elif leaf.transient or _RANDOM_STREAM.search(name):  # random streams and sown values
                passing.append(name)
            elif item.kind == "loose" and is_array(leaf.value) and is_log(name, shape_of(leaf.value)):
                left_out.append(name)
            elif is_array(leaf.value):
                _add(weights, name, leaf._replace(role=_role(leaf, item, part)), part, tree)
            elif not (leaf.value is None or isinstance(leaf.value, str | bytes | int | float)):
                kept = unread if isinstance(leaf.value, Unread) else opaque
                kept.append(f"{name} ({type(leaf.value).__name__})".strip())
        if item.key in adapted:
            weights.adapters.update(_low_ranks(item.value, part.prefix, weights.tensors))

    def layouts() -> Iterator[SavedLayout]:
        for item in items:
            if is_instance(item.value, "torch.nn", "Module"):
                own = (name for name in weights.tensors if weights.part(name).key == item.key)
                tensors = {unwrapped(name): weights.tensors[name] for name in own if name not in transient}
                prefix = unwrapped(parts[item.key].prefix)
                yield from frameworks.torch.saving.layouts_of(item.value, tensors, prefix)

    def once_merged(tensors: Entries) -> Iterator[SavedLayout]:
        for item in items:
            if item.key in adapted:
                prefix = unwrapped(parts[item.key].prefix)
                own = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
                yield from frameworks.torch.saving.layouts_of(item.value, own, prefix, is_merged=True)

    left_out, opaque, unread = (
        [ABSOLUTE_PATH.sub("<path>", x) for x in xs] for xs in (left_out, opaque, unread)
    )
    weights = replace(
        weights,
        transient=frozenset(transient),
        layouts=layouts,
        layouts_once_merged=once_merged,
        left_out=(*left_out, *passing),
    )
    weights = weights.noting("left out as training state", (key or "all of it" for key in left_out))
    return weights.noting("left out as not arrays", opaque).noting("left unread, and not run", unread)


def _has_lora(node: Any) -> bool:
    layers = node.modules() if is_instance(node, "torch.nn", "Module") else ()
    return any(is_instance(layer, "peft.tuners.lora", "LoraLayer") for layer in layers)


def _low_ranks(model: Any, prefix: str, names: Iterable[str]) -> dict[str, LowRank]:
    found = {unwrapped(prefix) + name: about for name, about in frameworks.peft.low_ranks(model)}
    return {name: found[unwrapped(name)] for name in names if unwrapped(name) in found}


def _settled(items: list[CheckpointItem]) -> list[CheckpointItem]:
    """Loose arrays and records are such only beside a model. In a tree of parameters, all are weights."""
    shapes = {item.key: shapes_in(item.value) for item in items if _is_tree(item)}
    shapes |= {key: {} for key, inner in shapes.items() if is_measure(key) and any(map(is_measure, inner))}
    models = {
        item.key: item
        for item in items
        if item.kind == "module"
        or (item.key in shapes and (_has_model_key(item) or looks_like_weights(shapes[item.key], ())))
    }
    in_doubt = shapes.keys() - models.keys()
    names = [name for item in models.values() for name in shapes_in(item.value)] if in_doubt else []
    is_checkpoint = any(item.kind in ("module", "state") for item in items)
    is_likely_one = any(_has_model_key(item) or isinstance(item.value, int) for item in items)  # or an epoch

    def is_weights(item: CheckpointItem) -> bool:
        if item.key in models or (item.key in in_doubt and looks_like_weights(shapes[item.key], names)):
            return True
        if not models:
            return item.kind == "loose" or not is_checkpoint
        if is_array(item.value) and looks_like_weights(shapes_in({item.key: item.value}), ()):
            return True
        if is_checkpoint or item.key in ("mean", "std", "var"):
            return False
        # PyTorch marks what it trains. Elsewhere, any array beside the layers may be a parameter.
        arrays = (leaf.value for leaf in array_leaves(item.value))
        return not is_likely_one or not all(is_record(each) or _is_from_torch(each) for each in arrays)

    return [
        item._replace(kind="weights") if item.kind in ("loose", "record") and is_weights(item) else item
        for item in items
    ]


def _is_from_torch(array: object) -> bool:
    return isinstance(array, LazyTensor) or is_instance(array, "torch", "Tensor")


def _is_tree(item: CheckpointItem) -> bool:
    return item.kind in ("weights", "loose") and not is_array(item.value)


def _has_model_key(item: CheckpointItem) -> bool:
    is_model = item.kind == "module" or isinstance(item.value, Mapping)
    return is_model and all(key in MODEL_KEYS for key in item.key.split("."))


def _parts(items: list[CheckpointItem]) -> dict[str, Part]:
    """A lone model under a usual key loses that key. All else keeps its key as a prefix."""
    models = [item for item in items if item.kind in ("module", "weights")]
    averages = _averages(models)
    main = [item for item in models if item.key not in averages]
    is_checkpoint = any(
        item.kind != "weights" or _has_model_key(item) for item in items if item.kind != "plain"
    )
    optional = {item.key for item in items if item.kind == "loose"}
    if main and is_checkpoint:
        optional |= averages
    parts = {item.key: Part(item.key, item.key and f"{item.key}.", item.key in optional) for item in items}
    if len(main) == 1 and _has_model_key(main[0]):
        taken = {name.partition(".")[0] for name in shapes_in(main[0].value)} if optional else set()
        if taken.isdisjoint(key.partition(".")[0] for key in optional):
            parts[main[0].key] = Part(main[0].key)
    return parts


def _averages(models: list[CheckpointItem]) -> set[str]:
    """An average may rename its model's tensors and skip its statistics, but it has every matrix."""

    def outline(item: CheckpointItem) -> Counter[Shape]:
        shapes = shapes_in(item.value).values()
        return Counter(filter(is_matrix, shapes)) or Counter(shapes)

    named = {item.key: outline(item) for item in models if _AVERAGE.search(item.key)}
    others = [outline(item) for item in models if named and item.key not in named]
    return {key for key, shapes in named.items() if any(model and model <= shapes for model in others)}


def _role(leaf: Leaf, item: CheckpointItem, part: Part) -> Role | None:
    if item.kind == "loose":
        return "buffer"
    role = leaf.role
    if role is None and is_instance(leaf.value, "torch", "Tensor"):
        role = frameworks.torch.modules.role_of(leaf.value)
    return "buffer" if part.optional and role == "frozen" else role  # an average moves without gradients


def _add(weights: Weights, name: str, leaf: Leaf, part: Part, tree: object) -> None:
    if name in weights.tensors:
        raise InputError(f"two tensors are named {name!r}")
    if len(weights.tensors) == MAX_TENSORS:
        raise InputError(f"more than {MAX_TENSORS:,} tensors")
    tensor = weights.tensors[name] = gathered_on_demand(name, leaf.value)
    weights.locations[name] = _location(leaf.value, tensor, tree if leaf.owner is None else leaf.owner)
    if leaf.role:
        weights.roles[name] = leaf.role
    if part.key:
        weights.parts[name] = part


def _location(value: Any, tensor: LazyTensor, holder: object) -> Hashable:
    if is_instance(value, "jax", "Array"):  # immutable, so handing one over is a real sync
        return id(holder), tensor.storage
    if isinstance(value, np.ndarray):
        return "cpu", value.__array_interface__["data"][0]
    if is_instance(value, "torch", "Tensor"):
        return frameworks.torch.memory.address(value) or tensor.storage
    return tensor.storage
