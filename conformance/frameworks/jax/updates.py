"""Reads from a step's graph what becomes of its gradients: the clip, the optimizer's chain, the update."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.frameworks.history import RATE, Event, Update
from conformance.frameworks.jax.gradients import UNCHANGED, following, transformation_of
from conformance.frameworks.jax.graph import Node, Source, ancestors, origin_of
from conformance.frameworks.jax.replay import arrays
from conformance.frameworks.jax.taken import Loss, Taken
from conformance.frameworks.watcher import OPTAX_SLOTS
from conformance.spec import ClipNorm, ClipValue
from conformance.spec.precision import SINGLE
from conformance.tensors.arrays import real_tensor
from conformance.tensors.tensor import Array, LazyTensor, Tensors

_FAR = 2.0**40  # gradients this much smaller than 1 meet no clip, and this much larger meet any
_CLAMPS = ("clamp", "max", "min")


@dataclass
class Updating:
    """The update of the parameters of one loss."""

    taken: Taken
    loss: Loss
    values: Mapping[Node, Array]  # of the step's results

    def update(self, name: str, step: int, norm: float | None) -> Update:
        """With a `norm`, the gradients are scaled to it."""
        length = self._length(self.values)
        planted = self._scaled(norm / length if norm and length else 1.0)
        planted = {node: value.astype(node.dtype) for node, value in planted.items()}
        clipped, gain = arrays(self._clipped.values(), given=planted), self._gain
        gradients = {name: self.taken.gradients[name] for name in self._names}
        raw = {name: each.shown(planted[each.node]) for name, each in gradients.items()}
        handed = {name: gradients[name].shown(clipped[x]) / gain for name, x in self._clipped.items()}
        frozen = (
            x.shown(planted[x.node]) for name, x in self.taken.gradients.items() if name in self._frozen
        )
        return Update(
            optimizer=name,
            step=step,
            weights=self.weights(self.taken.before),
            slots=dict(self._slots()),
            handed=_tensors(raw | {name: x.astype(raw[name].dtype) for name, x in handed.items()}),
            raw=_tensors(raw),
            scale=1.0,
            loss=self.taken.loss_in(self.loss, self.values),
            groups=None,
            clips=list(self._clips(step)),
            frozen_length=math.hypot(*map(_norm, frozen)),
        )

    def weights(self, state: Mapping[str, Node]) -> Tensors:
        found = arrays(state[name] for name in self._names)
        return _tensors({name: self.taken.gradients[name].single(found[state[name]]) for name in self._names})

    def chains(self) -> set[tuple[str, ...]]:
        """The transformations of Optax that each gradient passes, in order."""
        paths = (self._path(name) for name in self._names if self.taken.gradients[name].node.size > 1)
        stages = ((_stage(node) for node in path if Source.GRADIENT in node.sources) for path in paths)
        return {tuple(dict.fromkeys(filter(None, each))) for each in stages}

    def climbing(self) -> Iterator[str]:
        """The parameters that move further along their gradient than they would along its negative."""
        after = [self.taken.after[name] for name in self._names]
        along, against = (arrays(after, wide=True, given=self._scaled(sign)) for sign in (1, -1))
        for name, node in zip(self._names, after, strict=True):
            gradient = self.taken.gradients[name]
            grad, move = (
                gradient.shown(self.values[gradient.node]),
                gradient.single(along[node] - against[node]),
            )
            if np.vdot(grad.real.astype(float), move.real) > _norm(grad) * _norm(along[node]) * SINGLE**2:
                yield name

    @cached_property
    def _names(self) -> list[str]:
        return [name for name in self.taken.trained if name in self.loss.params and name in self.taken.after]

    @cached_property
    def _frozen(self) -> set[str]:
        others = {x: each for x, each in self.taken.gradients.items() if x not in self.taken.trained}
        return {x for x, each in others.items() if each.marks[0].inputs[2] in self.loss.weights}

    def _path(self, name: str) -> list[Node]:
        """All that its new value is computed from, element by element, since the gradient."""
        node = self.taken.gradients[name].node
        return ancestors(
            [self.taken.after[name]], lambda x: x.number <= node.number or x.size == 1 < node.size
        )

    def _scaled(self, factor: float, frozen: float | None = None) -> dict[Node, Array]:
        """Every gradient; those of frozen parameters by another factor, if one is given."""
        return {
            each.node: _wide(self.values[each.node])
            * (factor if frozen is None or name not in self._frozen else frozen)
            for name, each in self.taken.gradients.items()
        }

    def _length(self, values: Mapping[Node, Array], nodes: Mapping[str, Node] | None = None) -> float:
        gradients = self.taken.gradients
        nodes = nodes or {name: gradients[name].node for name in self._names}
        return math.hypot(*(_norm(gradients[name].shown(values[node])) for name, node in nodes.items()))

    @cached_property
    def _clipped(self) -> dict[str, Node]:
        return {name: node for name, (node, _) in self._limits.items()}

    @cached_property
    def _limits(self) -> dict[str, tuple[Node, Node]]:
        """The last step that limits each gradient before it meets the optimizer's state, and by what."""
        found = {}
        for name in self._names:
            start, path = self.taken.gradients[name].node, set(self._path(name))
            flow = {start}
            for node in following([start], self.taken.users, flow):
                if node in path and node.size == start.size and _keeps_direction(node, flow):
                    flow.add(node)
                    if limit := _limit_of(node, flow):
                        found[name] = node, limit
        return found

    def _probed(self, length: float) -> dict[Node, Array]:
        given = self._scaled(length / (self._length(self.values) or 1), frozen=0.0)
        return given | arrays(self._clipped.values(), wide=True, given=given)

    @cached_property
    def _gain(self) -> float:
        """A clip by hand may be applied together with the rate."""
        small = self._probed(1 / _FAR)
        pairs = [(small[self.taken.gradients[name].node], small[x]) for name, x in self._clipped.items()]
        through = sum(
            np.vdot(raw.ravel(), clipped.ravel()).real for raw, clipped in pairs if raw.size == clipped.size
        )
        return float(through / (sum(_norm(raw) ** 2 for raw, _ in pairs) or 1)) or 1.0

    def _clips(self, step: int) -> Iterator[Event]:
        """Found by what they let through of huge gradients."""
        huge = self._probed(_FAR)
        groups: dict[Node | None, dict[str, Node]] = defaultdict(dict)
        for name, node in self._clipped.items():
            groups[None if node.op in _CLAMPS else self._limits[name][1]][name] = node
        for limit, nodes in groups.items():
            largest = max(float(np.abs(huge[node]).max(initial=0)) for node in nodes.values())
            size = (self._length(huge, nodes) if limit else largest) / abs(self._gain)
            if 0 < size < math.sqrt(_FAR):
                yield Event("clip", step, frozenset(nodes), clip=(ClipNorm if limit else ClipValue)(size))

    def _slots(self) -> Iterator[tuple[str, LazyTensor]]:
        names = {node: name for name, node in self.taken.before.items()}
        for name in self._names:
            gradient = self.taken.gradients[name]
            for node in filter(names.__contains__, self._path(name)):
                path = names[node].split(".")
                for at in [
                    at for at, part in enumerate(path) if part in OPTAX_SLOTS and node is not gradient.param
                ][:1]:
                    yield f"{name}/{OPTAX_SLOTS[path[at]]}", real_tensor(name, gradient.single(node.value))
                    if count := self.taken.before.get(".".join([*path[:at], "count"])):
                        yield f"{name}/step", real_tensor(name, gradient.single(count.value))


def _scalars(node: Node) -> set[Node]:
    return {each for each in node.inputs if origin_of(each, UNCHANGED).size == 1}


def _keeps_direction(node: Node, flow: set[Node]) -> bool:
    """Of Optax's transformations only the clips and plain factors count."""
    inside = transformation_of(node)
    others = [each for each in node.inputs if each not in flow]
    is_scaling = node.op in ("mul", "div") and len(others) == 1
    is_known = is_scaling or node.op in UNCHANGED or node.op in (*_CLAMPS, "select_n")
    is_clip = not inside or "clip" in inside or inside in ("scale", "scale_by_schedule", "zero_nans")
    return is_known and is_clip and all(each in _scalars(node) or not each.is_real for each in others)


def _limit_of(node: Node, flow: set[Node]) -> Node | None:
    """The number that a gradient is clamped to, or the one that all gradients decide and it is scaled by."""
    scalars = (origin_of(each, UNCHANGED) for each in node.inputs if each in _scalars(node) - flow)
    return next((each for each in scalars if node.op in _CLAMPS or Source.GRADIENT in each.sources), None)


def _stage(node: Node) -> str:
    """A negative factor is the learning rate, and a negative decay is meant to come after it."""
    name = transformation_of(node)
    if name not in ("scale", "scale_by_schedule", "add_decayed_weights"):
        return name
    product = node.inputs[1] if node.op == "add" else node
    factors = [origin_of(each, UNCHANGED) for each in _scalars(product)] if product.op == "mul" else []
    signs = [
        bool(np.signbit(np.asarray(each.value, float)).all()) for each in factors if each.value is not None
    ]
    if name == "add_decayed_weights":
        return name if signs == [False] and np.any(factors[0].value) else ""
    return RATE if signs == [True] else ""


def _wide(values: Array) -> Array:
    return values.astype(np.promote_types(values.dtype, float))


def _norm(values: Array) -> float:
    return float(np.linalg.norm(_wide(values).ravel()))


def _tensors(found: Mapping[str, Array]) -> Tensors:
    return {name: real_tensor(name, each) for name, each in found.items()}
