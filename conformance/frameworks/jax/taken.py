"""One step as it was taken: which nodes are its state, its gradients and its losses."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from conformance.errors import InputError
from conformance.frameworks.jax.gradients import (
    Gradient,
    Users,
    gradient_of,
    param_of,
    placed,
    transformations_around,
    users_of,
)
from conformance.frameworks.jax.graph import Node, Source, ancestors
from conformance.frameworks.jax.operations import on_one_device
from conformance.frameworks.jax.replay import Values, arrays, replay


class Loss(NamedTuple):
    """What some parameters are trained on: a weighted sum over micro-batches and devices."""

    params: frozenset[str]
    weights: dict[Node, Any]

    def of(self, values: Values) -> Any:
        return sum(
            (values[node].reshape(-1) * weight.reshape(-1)).sum() for node, weight in self.weights.items()
        )


@dataclass
class Taken:
    nodes: list[Node]
    before: Mapping[str, Node]
    after: Mapping[str, Node]
    stated: Mapping[str, Node] = field(default_factory=dict)  # gradients that the step leaves in the run
    returned: Node | float | None = None

    @cached_property
    def users(self) -> Users:
        return users_of(self.nodes)

    @cached_property
    def gradients(self) -> dict[str, Gradient]:
        names, marks = {node: name for name, node in self.before.items()}, defaultdict(list)
        for mark in (node for node in self.nodes if node.op == "gradient"):
            if (param := param_of(mark)) in names:
                marks[names[param]].append(mark)
            elif Source.GRADIENT in param.sources and param in self._updates:
                raise InputError("the step differentiates weights that it has updated; give it one update")
        useful = set(ancestors(self.after.get(name, self.before[name]) for name in marks))
        return {
            name: placed(Gradient(param, tuple(marks[name]), self.stated[name]))
            if name in self.stated
            else gradient_of(param, marks[name], self.users, useful)
            for name, param in self.before.items()
            if name in marks
        }

    @cached_property
    def _updates(self) -> set[Node]:
        """The values that a state's new value is the last in a row of sums of."""
        sums = ancestors(
            self.after.values(), lambda node: node.op not in ("add", "sub", "convert_element_type")
        )
        return set(sums)

    @cached_property
    def trained(self) -> list[str]:
        """Those whose gradient leads to their new value; or all, if the step updates none."""
        updated = (name for name in self.gradients if name in self.after)
        return [x for x in updated if self.gradients[x].node in self.update_of(x)] or list(self.gradients)

    def update_of(self, name: str) -> list[Node]:
        """All that a parameter's new value is computed from, element by element, since its gradient."""
        node = self.gradients[name].node
        return ancestors([self.after[name]], lambda x: x.number <= node.number or x.size == 1 < node.size)

    @cached_property
    def halted(self) -> dict[Node, Node]:
        """Each new weight with the old one, which stands in for it where a later loss reads it."""
        pairs = ((self.after.get(name), each.param) for name, each in self.gradients.items())
        return {new: old for new, old in pairs if new and new.shape == old.shape and new is not old}

    @cached_property
    def changed(self) -> dict[str, Node]:
        """The state that the step computes anew."""
        return {name: x for name, x in self.after.items() if x.op != "input" and name in self.before}

    @cached_property
    def losses(self) -> list[Loss]:
        by_passes = defaultdict(list)
        for name in self.trained:
            by_passes[frozenset(mark.inputs[2] for mark in self.gradients[name].marks)].append(name)
        return [
            Loss(frozenset(names), _weights(min(map(self.gradients.__getitem__, names), key=_cost)))
            for names in by_passes.values()
        ]

    @cached_property
    def forward(self) -> list[Node]:
        passes = (node for loss in self.losses for node in loss.weights)
        return ancestors(passes, lambda node: node in self.halted or node.is_fixed)

    @cached_property
    def is_gathering(self) -> bool:
        """Its optimizer adds gradients up over several steps."""
        sums = (node for node in self.nodes if node.op == "add" and Source.GRADIENT in node.sources)
        return any("MultiSteps" in transformations_around(node) for node in sums)

    @cached_property
    def devices(self) -> int:
        return max((node.devices for node in self.nodes), default=1)

    @cached_property
    def results(self) -> list[Node]:
        """What the gradients, the losses and the returned loss are read from."""
        returned = [self.returned] if isinstance(self.returned, Node) else []
        passes = (node for loss in self.losses for node in loss.weights)
        return [*(self.gradients[name].node for name in self.trained), *passes, *returned]

    def returned_in(self, values: Values) -> float | None:
        """A number that Python added up has no node, but may be the loss or a plain multiple of it."""
        if isinstance(self.returned, Node):
            return float(np.asarray(values[self.returned], np.float64).mean())
        return self._multiple and self._multiple * self.loss_in(self.losses[0], values)

    def loss_in(self, loss: Loss, values: Values) -> float:
        return float(loss.of({node: np.asarray(values[node], np.float64) for node in loss.weights}))

    @cached_property
    def _multiple(self) -> float | None:
        if not isinstance(self.returned, float) or len(self.losses) != 1:
            return None
        own = self.loss_in(self.losses[0], arrays(self.losses[0].weights))
        terms = sum(weight.size for weight in self.losses[0].weights.values())
        unit = terms * max(node.unit for node in self.losses[0].weights)
        fitting = (x for x in (1, terms, 1 / terms) if math.isclose(self.returned, x * own, rel_tol=unit))
        return next(fitting, None)


def _cost(gradient: Gradient) -> tuple[bool, int]:
    return not gradient.param.size, gradient.param.size


def _weights(gradient: Gradient) -> dict[Node, Any]:
    """How much each backward pass counts in the gradient, on each device and in each row of a vmap."""

    def total(parts: Iterable[Any]) -> Any:
        given = dict(zip(gradient.marks, parts, strict=True))
        return gradient.shown(replay([gradient.node], wide=True, given=given)[gradient.node]).sum()

    with on_one_device(wide=True):
        shares = jax.grad(total)([jnp.ones(mark.shape, jnp.float64) for mark in gradient.marks])
    weights: dict[Node, Any] = {}
    for mark, share in zip(gradient.marks, map(np.asarray, shares), strict=True):
        _, param, loss, seed = mark.inputs
        count = math.prod(loss.shape)
        weight = share.reshape(count, -1).sum(1) / max(share.size // count, 1)
        weight = (weight * arrays([seed])[seed].astype(np.float64).ravel()).reshape(loss.shape)
        for axis, (name, size) in enumerate(mark.mesh):
            if name in param.uniform:  # then JAX has summed its gradient over these devices
                weight = np.broadcast_to(weight.sum(axis, keepdims=True), weight.shape)
            weight = weight / size if name in loss.uniform else weight
        weights[loss] = weights.get(loss, 0) + weight
    return weights
