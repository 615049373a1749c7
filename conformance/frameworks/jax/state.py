"""The arrays of a JAX run, and one step of it on a tape."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks.jax.graph import Node, is_real
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.jax.taping import Tape
from conformance.frameworks.loop import loss_in
from conformance.frameworks.trees import leaves
from conformance.tensors.arrays import is_array, is_instance

GRADS = "grads"  # the key under which a step may leave its gradients


def is_object(node: object) -> bool:
    return is_instance(node, "flax.nnx", "Pytree", "Variable")


def with_own_arrays(tree: Any) -> Any:
    """A tape knows arrays by identity, and a step may donate them. NNX objects get theirs in place."""

    has_arrays = any(map(is_array, jax.tree.leaves(tree)))

    def own(leaf: Any) -> Any:
        if is_object(leaf):
            frameworks.nnx.replace_arrays(leaf, own)
            return leaf
        if isinstance(leaf, float) and has_arrays:  # a parameter that starts as a number
            return jnp.asarray(leaf)
        if isinstance(leaf, np.ndarray):
            return jnp.array(leaf) if is_array(leaf) and is_real(leaf.dtype) else leaf
        return jax.device_put(leaf, may_alias=False) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(own, tree, is_leaf=is_object)


def made_own(run: Any) -> Any:
    entries = run if isinstance(run, MutableMapping) else getattr(run, "__dict__", None)
    if entries is None or is_object(run):
        return with_own_arrays(run)
    entries.update({key: with_own_arrays(each) for key, each in entries.items()})
    return run


def state_of(run: Any) -> dict[str, jax.Array]:
    is_plain = not (isinstance(run, Mapping | list | tuple) or is_object(run))
    found = leaves(getattr(run, "__dict__", run) if is_plain else run)
    return {each.name: each.value for each in found if isinstance(each.value, jax.Array)}


def take(
    read: Callable[[], dict[str, jax.Array]], step: Callable[[], object], *, still: bool = False
) -> Taken:
    tape = Tape(still=still)
    before = {name: tape.add_state(x) for name, x in read().items() if not name.startswith(f"{GRADS}.")}
    with tape.running():
        returned = loss_in(step())
    after = {name: tape.node_of(array) or tape.add_state(array) for name, array in read().items()}
    left = {name.removeprefix(GRADS): after.pop(name) for name in list(after) if name.startswith(f"{GRADS}.")}
    stated = {
        name: node
        for path, node in left.items()
        for name in before
        if node.op != "input" and (f".{name}".endswith(path) or path.endswith(f".{name}"))
    }
    taken = Taken(tape.nodes, before, after, stated, _returned(tape, returned))
    if left and (missing := [name for name in taken.gradients if name not in stated]):
        raise InputError(
            f'run["{GRADS}"] has no gradient of {missing[0]}; give it the tree of the parameters'
        )
    return taken


def _returned(tape: Tape, loss: Any) -> Node | float | None:
    """A number is taken for the last array that the step has seen with that value."""
    if (node := tape.node_of(loss)) or not (is_array(loss) or isinstance(loss, float)):
        return node if node and node.is_real and len(node.shape) <= 1 else None
    number = float(np.mean(np.asarray(loss, float)))
    equals = (
        each for each in reversed(tape.scalars) if float(np.mean(np.asarray(each.value, float))) == number
    )
    return next(equals, number)
