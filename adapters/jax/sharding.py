"""How each mode lays a step over devices."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, Shape, param_shapes

from ..mode_samples import STRATEGIES
from .device import Device, find_devices
from .layouts import flax_axes

Tree = TypeVar("Tree")
Split = Callable[[str, Shape], PartitionSpec]  # for each axis of a named array, the mesh axes that cut it

_spec: Callable[..., PartitionSpec] = PartitionSpec  # JAX leaves its constructor untyped
WHOLE, PER_DEVICE = _spec(), _spec("x")

# What each axis of a mode's mesh splits. Every axis has two devices.
_ROLES: dict[str, tuple[str, ...]] = {
    "data": ("batch",),
    "shard_map": ("batch",),
    "fsdp": ("batch-and-weights",),
    "tensor": ("columns-then-rows",),
    "expert": ("batch-and-experts",),
    **STRATEGIES,
}


@dataclass(frozen=True)
class Plan:
    """A mode on its devices."""

    mode: str
    model: spec.Model
    devices: tuple[Device, ...]

    @property
    def roles(self) -> dict[str, str]:
        return dict(zip("xy", _ROLES.get(self.mode, ()), strict=False))

    @property
    def remedied(self) -> bool:
        """Whether to pass what declarations.toml names as remedies, in place of the defaults."""
        return self.mode == "remedied"

    @property
    def shards(self) -> int:
        """How many parts of the batch have a loss and statistics of their own."""
        return len(self.devices) if self.mode == "shard_map" else 1

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.reshape(self.devices, (2,) * len(self.roles)), tuple(self.roles))

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        axes = flax_axes(self.model)
        return {name: tuple(shape[i] for i in axes[name]) for name, shape in param_shapes(self.model).items()}

    def weight_split(self, name: str, shape: Shape) -> PartitionSpec:
        """For a parameter, and for its gradient and any slot of its shape."""
        if self.shapes.get(name) != shape:
            return WHOLE
        return self._split(len(shape), lambda role: self._weight_axis(role, name))

    def batch_split(self, name: str, shape: Shape) -> PartitionSpec:
        axes = {"batch": 0, "batch-and-weights": 0, "batch-and-experts": 0}
        if name == "input" and not isinstance(self.model[0], spec.Embedding):
            axes["contracted"] = 1 if isinstance(self.model[0], spec.Conv) else len(shape) - 1
        return self._split(len(shape), axes.get)

    def buffer_split(self, name: str, shape: Shape) -> PartitionSpec:
        """Under shard_map, each device's statistics follow those of the one before."""
        return PER_DEVICE if self.shards > 1 else WHOLE

    def at_rest(self, split: PartitionSpec, shape: Shape) -> Sharding:
        """JAX stores no uneven shards, so between programs such an axis is whole on every device."""
        if not self.roles:
            return SingleDeviceSharding(self.devices[0])
        even = [over if shape[i] % _ways(over) == 0 else None for i, over in enumerate(split)]
        return NamedSharding(self.mesh, _spec(*even))

    def place(self, tree: Tree, split: Split) -> Tree:
        shardings = _by_name(tree, lambda name, x: self.at_rest(split(name, x.shape), x.shape))
        placed: Tree = jax.device_put(tree, shardings)
        return placed

    def constrain(self, tree: Tree, split: Split) -> Tree:
        """Inside a program the compiler pads, so there every split holds."""
        if not self.roles:
            return tree
        shardings = _by_name(tree, lambda name, x: NamedSharding(self.mesh, split(name, x.shape)))
        constrained: Tree = jax.lax.with_sharding_constraint(tree, shardings)  # type: ignore[no-untyped-call]
        return constrained

    def _split(self, ndim: int, axis_for: Callable[[str], int | None]) -> PartitionSpec:
        over = [tuple(name for name, role in self.roles.items() if axis_for(role) == i) for i in range(ndim)]
        return _spec(*(names or None for names in over))

    def _weight_axis(self, role: str, name: str) -> int | None:
        shape = self.shapes[name]
        if role == "columns-then-rows":
            role = "contracted" if name.rpartition(".")[0] in _row_parallel(self.model) else "output"
        if role == "batch-and-experts":
            return 0 if name in _stacked(self.model) else None
        if role == "batch-and-weights":  # the longest axis, an even one if there is any
            return max(range(len(shape)), key=lambda i: (shape[i] % 2 == 0, shape[i]))
        # A kernel ends in (inputs, outputs), and a table in (rows, width). A vector has no axis to contract.
        return {"output": len(shape) - 1, "contracted": len(shape) - 2}.get(role)


def make_plan(mode: str, model: spec.Model, device: str) -> Plan:
    if mode == "expert" and not _stacked(model):
        raise Unsupported("the model calls no layer with several experts, which this mode deals out")
    return Plan(mode, model, tuple(find_devices(device, 2 ** len(_ROLES.get(mode, ())))))


def shard_shape(split: PartitionSpec, shape: Shape) -> Shape:
    """With the compiler's padding."""
    return tuple(math.ceil(size / _ways(over)) for size, over in zip_longest(shape, split))


def seen_by(device: Device, tree: Any) -> Any:
    """NumPy copies, each pieced together from this device's shard and the others of the same replica."""

    def whole(x: jax.Array) -> Array:
        (replica,) = (shard.replica_id for shard in x.addressable_shards if shard.device == device)
        joined = np.zeros(x.shape, x.dtype)
        for shard in x.addressable_shards:
            if shard.replica_id == replica:
                joined[shard.index] = shard.data
        return joined

    return jax.tree.map(whole, tree)


def _row_parallel(model: spec.Model) -> set[str]:
    """Megatron's pairs: attention's last projection, and a layer after branches or one split by columns."""
    layers = spec.all_layers(model)
    in_branches = spec.all_layers(tuple(x for x in layers if isinstance(x, spec.Branches)))
    rows, after_columns = {f"{x.name}.out" for x in layers if isinstance(x, spec.Attention)}, False
    for x in layers:
        if isinstance(x, spec.Linear | spec.Conv) and not getattr(x, "tied_to", None):
            if after_columns and x not in in_branches:
                rows.add(x.name)
            after_columns = x.name not in rows
    return rows


def _stacked(model: spec.Model) -> set[str]:
    """The weights that have an entry for each of several experts, in layers that are called."""
    layers = spec.all_layers(model)
    unused = spec.all_layers(tuple(x for x in layers if isinstance(x, spec.Unused)))
    mixtures = (x for x in layers if isinstance(x, spec.Experts) and x.experts > 1 and x not in unused)
    return {name for x in mixtures for name, shape in x.param_shapes().items() if len(shape) == 3}


def _ways(over: str | tuple[str, ...] | None) -> int:
    """Into how many parts these mesh axes cut an axis."""
    return 2 if isinstance(over, str) else 1 << len(over or ())


def _by_name(tree: Any, function: Callable[[str, Any], Any]) -> Any:
    """Maps over leaves, each with the key that it has in its own dictionary."""
    return jax.tree.map_with_path(lambda path, x: function(getattr(path[-1], "key", ""), x), tree)
