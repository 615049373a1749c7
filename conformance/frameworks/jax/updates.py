"""Reads an update from a step's graph: what it is handed, its chain of transformations, its direction."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.frameworks.history import OVER_DEVICES, RATE, Update
from conformance.frameworks.jax.clips import Clipping
from conformance.frameworks.jax.gradients import UNCHANGED, Gradient, scalars_of, transformation_of
from conformance.frameworks.jax.graph import Node, Source, origin_of
from conformance.frameworks.jax.operations import length, widened
from conformance.frameworks.jax.replay import arrays
from conformance.frameworks.jax.taken import Loss, Taken
from conformance.frameworks.watcher import OPTAX_SLOTS
from conformance.results.finding import LIMIT
from conformance.spec.precision import SINGLE
from conformance.tensors.arrays import real_tensor
from conformance.tensors.tensor import Array, LazyTensor, Tensors


@dataclass
class Updating:
    """The parameters of one loss."""

    taken: Taken
    loss: Loss
    values: Mapping[Node, Array]  # of the step's results, and of all gradients

    def update(self, optimizer: str, step: int, norm: float | None) -> Update:
        """With a `norm`, the gradients are scaled to it."""
        clipping = Clipping(self.taken, list(self._own), self.values)
        scaled = self._scaled(norm / (clipping.joint_length() or norm)) if norm else {}
        given = {**self.values, **{node: value.astype(node.dtype) for node, value in scaled.items()}}
        given = {each.node: given[each.node] for each in self.taken.gradients.values()}
        raw = {name: each.shown(given[each.node]) for name, each in self._own.items()}
        frozen = (each for name, each in self.taken.gradients.items() if name not in self.taken.trained)
        return Update(
            optimizer=optimizer,
            step=step,
            weights=_tensors({name: each.single(each.param.value) for name, each in self._own.items()}),
            slots=dict(self._slots()),
            handed=_tensors(raw | clipping.clipped(given)),
            raw=_tensors(raw),
            scale=1.0,
            loss=self.taken.loss_in(self.loss, self.values),
            groups=None,
            clips=list(clipping.events(step)),
            frozen_length=math.hypot(*(length(each.shown(given[each.node])) for each in frozen)),
        )

    def chains(self) -> set[tuple[str, ...]]:
        """The transformations of Optax that each gradient passes, in order."""
        paths = (self.taken.update_of(name) for name, each in self._own.items() if each.node.size > 1)
        gradients = {each.node for each in self._own.values()}
        stages = (
            (_stage(x) for x in path if Source.GRADIENT in x.sources and x not in gradients) for path in paths
        )
        return {_chain(list(filter(None, each))) for each in stages}

    def climbing(self) -> Iterator[str]:
        """The parameters that move further along their gradient than they would along its negative."""
        after = {name: self.taken.after[name] for name in self._own}
        along, against = (arrays(after.values(), wide=True, given=self._scaled(sign)) for sign in (1, -1))
        for name, node in after.items():
            gradient = self._own[name]
            grad, move = (
                gradient.shown(self.values[gradient.node]),
                gradient.single(along[node] - against[node]),
            )
            least = length(move) / LIMIT + SINGLE**2 * length(along[node])  # a trust ratio turns it a little
            if np.vdot(widened(grad).real, move.real) > least * length(grad):
                yield name

    @cached_property
    def _own(self) -> dict[str, Gradient]:
        names = (name for name in self.taken.trained if name in self.loss.params and name in self.taken.after)
        return {name: self.taken.gradients[name] for name in names}

    def _scaled(self, factor: float) -> dict[Node, Array]:
        return {each.node: widened(self.values[each.node]) * factor for each in self.taken.gradients.values()}

    def _slots(self) -> Iterator[tuple[str, LazyTensor]]:
        """The state that an update reads is known by the names of Optax's fields."""
        paths = {node: name.split(".") for name, node in self.taken.before.items()}
        for name, gradient in self._own.items():
            for node in (x for x in self.taken.update_of(name) if x in paths and x is not gradient.param):
                if field := next(filter(OPTAX_SLOTS.__contains__, paths[node]), None):
                    yield f"{name}/{OPTAX_SLOTS[field]}", real_tensor(name, gradient.single(node.value))
                    beside = paths[node][: paths[node].index(field)]
                    if count := self.taken.before.get(".".join([*beside, "count"])):
                        yield f"{name}/step", real_tensor(name, gradient.single(count.value))


def _chain(stages: list[str]) -> tuple[str, ...]:
    """Of two negative factors, the first only turns the gradient round."""
    return tuple(dict.fromkeys(x for at, x in enumerate(stages) if x != RATE or RATE not in stages[at + 1 :]))


def _stage(node: Node) -> str:
    """A negative factor is the learning rate, and a negative decay is meant to come after it."""
    if node.op in ("psum", "psum_invariant") and node.size > 1:
        return OVER_DEVICES
    name = transformation_of(node)
    if name not in ("scale", "scale_by_schedule", "add_decayed_weights"):
        return name
    product = node.inputs[1] if node.op == "add" else node
    if product.op != "mul" or len(factors := scalars_of(product)) != 1:
        return ""
    factor = float(widened(origin_of(factors[0], UNCHANGED).value).real.ravel()[0])
    if name == "add_decayed_weights":
        return name if factor > 0 else ""
    return RATE if math.copysign(1, factor) < 0 else ""


def _tensors(found: Mapping[str, Array]) -> Tensors:
    return {name: real_tensor(name, each) for name, each in found.items()}
