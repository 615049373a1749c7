"""Replays a step in float64 from moved weights, and finds the calls whose gradient is not their slope."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformance.frameworks.jax.graph import Node, ancestors
from conformance.frameworks.jax.operations import length, widened
from conformance.frameworks.jax.replay import Hook, arrays
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.trial import Call, Shift, Trial, move_scale, shake_size
from conformance.results.finding import LIMIT
from conformance.spec.precision import SINGLE
from conformance.tensors.tensor import Array

# JAX rounds the constants of its own derivatives, as that of erf, to the step's dtype.
_EXACT = (2 / math.sqrt(math.pi), math.sqrt(math.pi) / 2, math.log(2))
_PLAIN_DIGITS = 16  # a fraction of this many parts is taken to be exact


@dataclass
class Moved:
    """A trial in which no update takes effect. A held call keeps its value, and passes no gradient."""

    taken: Taken
    trial: Trial
    is_held: Callable[[Call], bool]

    @cached_property
    def marks(self) -> list[Node]:
        return [each for each in ancestors(self.taken.results) if each.op in ("surrogate", "cotangent")]

    @cached_property
    def held(self) -> list[Node]:
        return [x for x in self.marks if x.params["is_output"] and self.is_held(x.params["call"])]

    def values(self, also: Collection[Node] = (), nudged: float | None = None) -> dict[Node, Array]:
        given, outputs = self._weights(self.trial.shift), [x for x in self.held if x.op == "surrogate"]
        kept = self._run(outputs, self._weights(None), None) if outputs else {}
        given |= {node: kept.get(node, np.zeros(node.shape, node.dtype)) for node in self.held}
        return self._run([*self.taken.results, *also], given, nudged)

    def slopes(self, values: dict[Node, Array]) -> dict[str, tuple[float, float]]:
        """Each gradient along its direction, and the length of the terms of that sum."""
        found = {}
        for name in set(self.taken.trained) & self._shift.params:
            gradient, scale = self.taken.gradients[name], move_scale(self._rms(name))
            grad = np.asarray(gradient.shown(values[gradient.node]))
            along = float(np.vdot(grad.real, _direction("move", name, grad.shape)))
            found[name] = along * scale, length(grad) * scale
        return found

    def blur(self, slopes: dict[str, tuple[float, float]]) -> float:
        """What the slope may be off by, because constants that only the backward pass has were rounded."""

        def constants(nodes: Sequence[Node]) -> set[float]:
            return set(filter(None, map(_constant, nodes)))

        own = constants(ancestors(self.taken.results)) - constants(self.taken.forward)
        rounded = (each for each in own if math.frexp(each)[0] * _PLAIN_DIGITS % 1)
        others = (self.slopes(self.values(nudged=each)) for each in rounded)
        return math.hypot(*(sum(other[x][0] - slopes[x][0] for x in slopes) for other in others))

    def suspects(self, error: float) -> list[Call]:
        """The cuts and custom rules that account for a share of this error in the slope."""
        shares: dict[Call, float] = defaultdict(float)
        # The cotangents of a true derivative weigh a call's outputs as they weigh its inputs.
        custom = {
            x: x.inputs[1] for x in self.marks if x.op == "cotangent" and x.params["call"].kind != "cut"
        }
        ahead, behind = (each.values([*custom, *custom.values()]) for each in self._ends())
        for cotangent, value in custom.items():
            moved = np.vdot(ahead[cotangent] + behind[cotangent], ahead[value] - behind[value]).real / 2
            shares[cotangent.params["call"]] += -moved if cotangent.params["is_output"] else moved
        for cut in dict.fromkeys(x.params["call"] for x in self.marks if x.params["call"].kind == "cut"):
            first, second = (self._loss(each.values()) for each in self._ends(cut))
            shares[cut] = self._loss(ahead) - self._loss(behind) - (first - second)
        least = abs(error * 2 * self._shift.size) / LIMIT**2
        found = (call for call in shares if abs(shares[call]) > least and not self.is_held(call))
        return sorted(found, key=lambda call: -abs(shares[call]))

    @property
    def _shift(self) -> Shift:
        return self.trial.shift or Shift(0.0, frozenset())

    def _ends(self, cut: Call | None = None) -> Iterator["Moved"]:
        """Ahead and behind, with this call held too."""
        for size in (self._shift.size, -self._shift.size):
            trial = replace(self.trial, shift=self._shift._replace(size=size))
            yield Moved(self.taken, trial, lambda call: call == cut or self.is_held(call))

    def _loss(self, values: dict[Node, Array]) -> float:
        return sum(self.taken.loss_in(x, values) for x in self.taken.losses if x.params & self._shift.params)

    def _run(self, wanted: list[Node], given: dict[Node, Array], nudged: float | None) -> dict[Node, Array]:
        return arrays(wanted, wide=True, given=given, instead=self.taken.halted, hook=_constants(nudged))

    def _rms(self, name: str) -> float:
        values = self.taken.gradients[name].param.value
        return length(values) / math.sqrt(values.size or 1)

    def _weights(self, shift: Shift | None) -> dict[Node, Array]:
        found = {}
        for name, gradient in self.taken.gradients.items():
            values = widened(gradient.param.value).copy()
            shape = gradient.single(values).shape
            if name in self.trial.shaken:
                values += shake_size(self._rms(name)) * _direction("shake", name, shape)
            if shift and name in shift.params:
                values += shift.size * move_scale(self._rms(name)) * _direction("move", name, shape)
            found[gradient.param] = values
        return found


def _direction(purpose: str, name: str, shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(zlib.crc32(f"{purpose} {name}".encode())).standard_normal(shape)


def _constant(node: Node) -> float | None:
    """The size of a literal that is narrower than float64, unless its exact value is known."""
    is_literal = node.op == "input" and not (node.shape or node.sources)
    if not (is_literal and node.unit >= SINGLE and node.dtype.kind != "c") or _exact(node):
        return None
    return abs(float(node.value)) if math.isfinite(node.value) else None


def _exact(node: Node) -> float | None:
    return next((x for x in _EXACT if np.array(x, node.dtype) == abs(np.asarray(node.value))), None)


def _constants(nudged: float | None) -> Hook:
    def hook(node: Node, value: Any, _: object) -> Any:
        if node.op != "input" or node.shape or node.sources or not node.is_real:
            return value
        if exact := _exact(node):
            return np.sign(np.asarray(value)) * exact
        return np.asarray(value) * (1 + node.unit / 4) if nudged and _constant(node) == nudged else value

    return hook
