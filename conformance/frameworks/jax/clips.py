"""Finds the clip in a step's graph by what it does, so one by hand counts as Optax's does."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.frameworks.history import Event
from conformance.frameworks.jax.gradients import UNCHANGED, following, scalars_of, transformation_of
from conformance.frameworks.jax.graph import Node, Source, origin_of
from conformance.frameworks.jax.operations import length, widened
from conformance.frameworks.jax.replay import arrays
from conformance.frameworks.jax.taken import Taken
from conformance.spec import ClipNorm, ClipValue
from conformance.tensors.tensor import Array

_FAR = 2.0**40  # gradients this much smaller than 1 meet no clip, and this much larger meet any
_CLAMPS = ("clamp", "max", "min")


@dataclass
class Clipping:
    """Of the parameters of one update."""

    taken: Taken
    names: list[str]
    values: Mapping[Node, Array]  # of all gradients

    def joint_length(self) -> float:
        gradients = map(self.taken.gradients.__getitem__, self.names)
        return math.hypot(*(length(each.shown(self.values[each.node])) for each in gradients))

    def clipped(self, given: Mapping[Node, Array], *, wide: bool = False) -> dict[str, Array]:
        """What it makes of these gradients. Those that it does not touch are left out."""
        values = arrays((node for node, _ in self._limits.values()), wide=wide, given=given)
        shown = {name: self.taken.gradients[name].shown(values[x]) for name, (x, _) in self._limits.items()}
        return {name: (widened(each) / self._gain).astype(each.dtype) for name, each in shown.items()}

    def events(self, step: int) -> Iterator[Event]:
        """A limit is what it lets through of huge gradients."""
        groups: dict[Node | None, dict[str, Array]] = defaultdict(dict)
        for name, values in self.clipped(self._of_length(_FAR), wide=True).items():
            node, limit = self._limits[name]
            groups[None if node.op in _CLAMPS else limit][name] = values
        for by_norm, group in groups.items():
            largest = max(float(np.abs(each).max(initial=0)) for each in group.values())
            size = math.hypot(*map(length, group.values())) if by_norm else largest
            if 0 < size < math.sqrt(_FAR):
                yield Event("clip", step, frozenset(group), clip=(ClipNorm if by_norm else ClipValue)(size))

    def _of_length(self, joint: float) -> dict[Node, Array]:
        """With no gradient for the frozen parameters."""
        factor = joint / (self.joint_length() or 1)
        return {
            each.node: widened(self.values[each.node]) * (factor if name in self.taken.trained else 0)
            for name, each in self.taken.gradients.items()
        }

    @cached_property
    def _gain(self) -> float:
        """A clip by hand may be applied together with the rate."""
        small = self._of_length(1 / _FAR)
        values = arrays((node for node, _ in self._limits.values()), wide=True, given=small)
        through = whole = 0.0
        for name, (node, _) in self._limits.items():
            gradient = self.taken.gradients[name]
            raw = gradient.shown(small[gradient.node])
            through, whole = (
                through + np.vdot(raw, gradient.shown(values[node])).real,
                whole + length(raw) ** 2,
            )
        return float(through / whole) if through else 1.0

    @cached_property
    def _limits(self) -> dict[str, tuple[Node, Node]]:
        """The last step that limits each gradient before it meets the optimizer's state, and by what."""
        found = {}
        for name in self.names:
            start, path = self.taken.gradients[name].node, set(self.taken.update_of(name))
            flow = {start}
            for node in following([start], self.taken.users, flow):
                if node in path and node.size == start.size and _keeps_direction(node, flow):
                    flow.add(node)
                    if limit := _limit_of(node, flow):
                        found[name] = node, limit
        return found


def _keeps_direction(node: Node, flow: set[Node]) -> bool:
    """Of Optax's transformations only the clips and plain factors count."""
    inside, others = transformation_of(node), [each for each in node.inputs if each not in flow]
    is_scaling = node.op in ("mul", "div") and len(others) == 1
    is_known = is_scaling or node.op in UNCHANGED or node.op in (*_CLAMPS, "select_n")
    is_clip = not inside or "clip" in inside or inside in ("scale", "scale_by_schedule", "zero_nans")
    return is_known and is_clip and all(each in scalars_of(node) or not each.is_real for each in others)


def _limit_of(node: Node, flow: set[Node]) -> Node | None:
    """The number that a gradient is clamped to, or the one that all gradients decide and it is scaled by."""
    scalars = (origin_of(each, UNCHANGED) for each in scalars_of(node) if each not in flow)
    return next((each for each in scalars if node.op in _CLAMPS or Source.GRADIENT in each.sources), None)
