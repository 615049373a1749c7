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
    last, found = steps[-1], {}
    forward, successors = set(last.forward), {}
    for name, node in last.before.items():
        if node.is_real and all(each.after.get(name) is each.before.get(name) for each in steps):
            successors[name] = [each for each in _sums_of(last, node) if each not in forward]
    values = arrays(each for own in successors.values() for each in own)
    for name, own in successors.items():
        old = np.asarray(last.before[name].value)
        if moved := [
            x for x in own if values[x].size != old.size or (values[x].ravel() != old.ravel()).any()
        ]:
            is_trained = Source.GRADIENT in moved[0].sources
            found[name] = "weights" if name in last.gradients else "optimizer" if is_trained else "statistics"
    if len(steps) > 1 and not found and _starts_afresh(last):
        found["the optimizer's state"] = "made anew"
    return found  # type: ignore[return-value]


def _sums_of(taken: Taken, state: Node) -> Iterator[Node]:
    """Each `c · state + news` of the state's own size."""
    waiting, is_param = [state], any(each.param is state for each in taken.gradients.values())
    while waiting:
        for user in taken.users.get(node := waiting.pop(), ()):
            others = [each for each in user.inputs if each is not node]
            if user.size > node.size or not user.is_real:
                continue
            if user.op in UNCHANGED or (
                user.op == "mul" and all(origin_of(x, UNCHANGED).size == 1 for x in others) and others
            ):
                waiting += [] if is_param and user.op == "mul" else [user]
            elif user.op in (*SUMS, "sub") and user.size == node.size and others and others[0].sources:
                is_update = Source.GRADIENT in others[0].sources
                yield from (
                    [user] if is_update or (user.op != "sub" and not is_param and node is not state) else ()
                )


def _starts_afresh(taken: Taken) -> bool:
    """The moments that Optax adds a gradient to are no part of the run, and are zero."""
    olds = [
        each
        for node in ancestors(
            taken.changed.values(), lambda x: Source.GRADIENT not in x.sources or x.op == "gradient"
        )
        if node.op in SUMS and node.size > 1 and _remembers(transformation_of(node))
        for each in node.inputs
        if each.op == "mul" and each.size == node.size and Source.GRADIENT not in each.sources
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
    return not np.array_equal(
        np.asarray(again).astype(complex), values[pieces].astype(complex), equal_nan=True
    )
