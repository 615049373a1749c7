"""Follows each parameter's gradient from its backward passes, over micro-batches and devices, to its use."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from heapq import heappop, heappush
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from conformance.frameworks.jax.graph import Node, Source, frames_of, origin_of, package_of
from conformance.frameworks.jax.operations import CASTS, MOVES, compute, widened
from conformance.frameworks.jax.replay import arrays

Users = Mapping[Node, Sequence[Node]]

SUMS = ("add", "add_any")
UNCHANGED = MOVES | CASTS | {"all_gather"}
_JOINS = (*SUMS, "concatenate", "psum", "psum_invariant", "reduce_scatter", "reduce_sum", "stack")
_TRANSFORMATION = re.compile(r"(?:.*\.)?(\w+)\.(?:<locals>\.)?update(?:_fn)?")


class Gradient(NamedTuple):
    """Of one parameter, summed or averaged as the step does it, and not yet clipped."""

    param: Node
    marks: tuple[Node, ...]
    node: Node
    factor: float = 1.0  # on the node's value
    dealt: tuple[Node, ...] = ()  # how the parameter came into the mesh that `node` is in
    replicas: int = 0  # the length of the first axis, if `pmap` is given a copy for each device

    def shown(self, value: Any) -> Any:
        """A value of `node`, or of one like it, in the parameter's layout."""
        for entry in reversed(self.dealt):
            piece = value.reshape(entry.shape)
            value = compute(Node("exit", (), (), None, Source(0), params=entry.params), [piece])
        value = value.reshape(-1, *self.param.shape)
        value = value[0] if len(value) == 1 else value.mean(0)  # of gradients that are clipped one by one
        return self.single(value if self.factor == 1 else value * self.factor)

    def single(self, value: Any) -> Any:
        return value[0] if self.replicas else value


class _Step(NamedTuple):
    source: Node
    factor: float
    may_be_rate: bool  # in an update by hand; a factor of 1/n is still a mean's


def users_of(nodes: Sequence[Node]) -> Users:
    users = defaultdict(list)
    for node in nodes:
        for each in node.inputs[: 1 if node.op == "gradient" else None]:
            users[each].append(node)
    return users


def scalars_of(node: Node) -> list[Node]:
    """Those of its inputs that are one number, however it is broadcast."""
    return [each for each in node.inputs if origin_of(each, UNCHANGED).size == 1]


def transformation_of(node: Node) -> str:
    """The innermost of Optax's that computes it, as in "scale_by_adam"; or nothing."""
    return next(filter(None, (_transformation(code) for code, _ in frames_of(node))), "")


def transformations_around(node: Node) -> set[str]:
    return {_transformation(code) for code, _ in frames_of(node)}


@cache
def _transformation(code: CodeType) -> str:
    match = _TRANSFORMATION.fullmatch(getattr(code, "co_qualname", ""))
    return match[1] if match and package_of(code) == "optax" else ""


def following(starts: Sequence[Node], users: Users, flow: set[Node]) -> Iterator[Node]:
    """The users of `starts` in the order of computing, and those of what the caller adds to `flow`."""
    waiting: list[tuple[int, Node]] = []
    seen = set(starts)

    def wait_for(node: Node) -> None:
        for user in users.get(node, ()):
            if user not in seen:
                seen.add(user)
                heappush(waiting, (user.number, user))

    for each in starts:
        wait_for(each)
    while waiting:
        yield (node := heappop(waiting)[1])
        if node in flow:
            wait_for(node)


def gradient_of(param: Node, marks: Sequence[Node], users: Users, useful: set[Node]) -> Gradient:
    """It is the last linear function of the marks that is made outside Optax. `useful` lead to an update."""
    flow = set(marks)
    least = min(param.size, origin_of(marks[0].inputs[1], MOVES).size, marks[0].size) // marks[0].devices
    is_optax = False
    for node in following(marks, users, flow):
        if transformation_of(node):
            is_optax = True
        elif node.size >= least and _is_linear(node, flow):
            flow.add(node)
    whole = [node for node in flow if _fits(node, param, marks[0])] or list(marks)
    last = max(set(whole) & useful or whole, key=lambda each: each.number)
    # The last steps may be one branch of several, as in the moments of an Adam by hand.
    steps, node, factor = list(_last_steps(last, flow, len(marks))), last, 1.0
    for at, (source, _, _) in enumerate(steps, start=1):
        if source in whole and sum(each in useful for each in set(users[source])) > 1:
            node, factor = source, math.prod(each.factor for each in steps[:at])
    rate = 1.0 if is_optax else math.prod(each.factor for each in steps if each.may_be_rate)
    return placed(Gradient(param, tuple(marks), node, factor / rate))


def placed(gradient: Gradient) -> Gradient:
    entries = [each for each in _way_in(gradient.marks[0]) if each.op == "enter"][::-1]
    dealt = tuple(each for each in entries if len(each.mesh) <= len(gradient.node.mesh))
    values = np.asarray(gradient.param.value)
    is_split = entries and len(values.shape) and values.size == np.prod(entries[0].shape)
    is_whole = is_split and len(values) == entries[0].devices and (values == values[0]).all()
    is_replicated = is_whole and gradient.marks[0].inputs[1].shape[len(entries[0].mesh) :] == values.shape[1:]
    return gradient._replace(dealt=dealt, replicas=len(values) if is_replicated else 0)


def param_of(mark: Node) -> Node:
    """What a gradient is taken with respect to, before it was cast, sharded or broadcast."""
    return list(_way_in(mark))[-1]


def _way_in(mark: Node) -> Iterator[Node]:
    node = mark.inputs[1]
    while node.op in UNCHANGED:
        yield node
        node = node.inputs[0]
    yield node


def _fits(node: Node, param: Node, mark: Node) -> bool:
    entry = [each for each in _way_in(mark) if each.op == "enter" and each.mesh == node.mesh]
    return node.size == (entry[0].size if entry else param.size)


def _is_linear(node: Node, flow: set[Node]) -> bool:
    others = [each for each in node.inputs if each not in flow]
    if node.op in UNCHANGED or node.op in _JOINS or node.op in ("neg", "slice", "take"):
        return not any(each.sources for each in others)  # an accumulator starts as zeros
    is_scaling = node.op == "mul" or (node.op == "div" and node.inputs[0] in flow)
    return is_scaling and len(others) == 1 and _is_coefficient(others[0])


def _is_coefficient(node: Node) -> bool:
    """One number, or one for each micro-batch."""
    return Source.GRADIENT not in node.sources and (
        origin_of(node, MOVES).size == 1 or Source.STATE not in node.sources
    )


def _last_steps(node: Node, flow: set[Node], passes: int) -> Iterator[_Step]:
    """Backwards, as far as each only rearranges its source or multiplies it by one number other than zero."""
    while node.op != "gradient" and (node.op in UNCHANGED or node.op in ("div", "mul", "neg")):
        source = next(each for each in node.inputs if each in flow)
        factor, may_be_rate = (-1.0, True) if node.op == "neg" else (1.0, False)
        if node.op in ("div", "mul"):
            other = next(each for each in node.inputs if each is not source)
            factor, *rest = map(float, np.unique(widened(arrays([other])[other]).real))
            if rest or not factor:
                return
            is_mean = any(math.isclose(factor * x, 1, rel_tol=2 * other.unit) for x in (passes, node.devices))
            may_be_rate = node.op == "mul" and not (is_mean or Source.DATA in other.sources)
        yield _Step(source, 1 / factor if node.op == "div" else factor, may_be_rate)
        node = source
