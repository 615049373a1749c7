"""Finds what a step should carry over to the next, and does not: new state, a new key, equal replicas."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from conformance.frameworks.history import Dropped
from conformance.frameworks.jax.gradients import SUMS, UNCHANGED, transformation_of
from conformance.frameworks.jax.graph import Node, Source, ancestors, line_of, origin_of
from conformance.frameworks.jax.operations import compute, on_one_device
from conformance.frameworks.jax.replay import arrays
from conformance.frameworks.jax.taken import Taken

_REMEMBERING = ("trace", "ema")  # besides those that are called scale_by_...


def dropped(steps: Sequence[Taken]) -> dict[str, Dropped]:
    """State that stays the very same array, though a step computes its successor."""
    last, forward = steps[-1], set(steps[-1].forward)
    still = (name for name in last.before if all(x.after.get(name) is x.before.get(name) for x in steps))
    successors = [
        (name, node)
        for name in still
        for node in _successors(last, last.before[name], is_param=name in last.gradients)
        if node not in forward
    ]
    values = arrays(node for _, node in successors)
    updates = {node for name in last.trained if name in last.after for node in last.update_of(name)}
    found: dict[str, Dropped] = {}
    for name, node in successors:
        if not np.array_equal(values[node].ravel(), last.before[name].value.ravel()):
            is_trained = transformation_of(node) or node in updates
            found[name] = "weights" if name in last.gradients else "optimizer" if is_trained else "statistics"
    return {"optimizer state": "made anew"} if not found and _starts_afresh(last) else found


def _successors(taken: Taken, state: Node, *, is_param: bool) -> Iterator[Node]:
    """A sum of the state and something made of a gradient, or a moving average: `c · state + news`."""
    if not state.is_real:  # a count of Optax's
        yield from (
            each for each in taken.users.get(state, ()) if each.op == "add" and transformation_of(each)
        )
    waiting = [state] if state.is_real else []
    while waiting:
        node = waiting.pop()
        for user in (each for each in taken.users.get(node, ()) if each.is_real and each.size <= node.size):
            others = [each for each in user.inputs if each is not node]
            is_scaled = user.op == "mul" and [origin_of(each, UNCHANGED).size for each in others] == [1]
            if user.op in UNCHANGED or (is_scaled and not is_param):
                waiting.append(user)
            elif user.op in (*SUMS, "sub") and others and others[0].sources:
                is_average = user.op != "sub" and not is_param and node is not state
                if is_average or Source.GRADIENT in others[0].sources:
                    yield user


def _starts_afresh(taken: Taken) -> bool:
    """The moments that Optax adds a gradient to are no part of the run, and are zero."""
    used = ancestors(taken.changed.values(), lambda node: node.op == "gradient")
    sums = (x for x in used if x.op in SUMS and x.size > 1 and Source.GRADIENT in x.sources)
    terms = (each for node in sums if _remembers(transformation_of(node)) for each in node.inputs)
    olds = [
        each for each in terms if each.op == "mul" and each.size > 1 and Source.GRADIENT not in each.sources
    ]
    is_outside = bool(olds) and not any(Source.STATE in each.sources for each in olds)
    return is_outside and not any(each.any() for each in arrays(olds).values())


def _remembers(transformation: str) -> bool:
    return transformation in _REMEMBERING or transformation.startswith("scale_by_")


def repeated_draws(first: Taken, second: Taken) -> list[str]:
    """The lines at which the second step's loss draws from a key of the first's."""

    def keys(taken: Taken) -> Iterator[tuple[bytes, Node]]:
        losses = (node for loss in taken.losses for node in loss.weights)
        for node in ancestors(losses, taken.halted.__contains__):
            if node.op == "random_bits" and (key := node.inputs[0].value) is not None:
                yield np.asarray(jax.random.key_data(key)).tobytes(), node

    with on_one_device():
        used = dict(keys(first))
        return list(dict.fromkeys(line_of(node) for key, node in keys(second) if key in used))


def apart(taken: Taken) -> Iterator[str]:
    """The parameters whose copies on the devices are no longer equal."""
    for name, gradient in taken.gradients.items():
        new = taken.after.get(name, gradient.param)
        if gradient.replicas:
            is_apart = ((values := arrays([new])[new]) != values[0]).any()
        else:
            is_apart = any(map(_is_uneven, _joins(new)))
        yield from [name] if is_apart else ()


def _joins(new: Node) -> list[Node]:
    """Where the devices' pieces of it, or of its gradient, are put together."""
    sources = ancestors([new], lambda node: node.op == "exit" or node.size != new.size)
    return [each for each in sources if each.op == "exit" and each.size == new.size]


def _is_uneven(joined: Node) -> bool:
    """JAX takes the first device's piece on trust."""
    pieces, values = joined.inputs[0], arrays([joined, joined.inputs[0]])
    with on_one_device():
        again = compute(Node("enter", (), (), None, Source(0), params=joined.params), [values[joined]])
    return bool(again.tobytes() != values[pieces].tobytes())
