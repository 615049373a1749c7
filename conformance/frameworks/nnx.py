"""Reads and watches Flax NNX modules. They have no hooks, so the user hands over the gradients."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import jax
from flax import nnx

from conformance.frameworks.trees import Leaf, Role, as_leaves
from conformance.frameworks.watcher import Watcher, optax_slots
from conformance.tensors.arrays import is_array
from conformance.tensors.tensor import Tensors


def children(node: object) -> Iterator[Leaf]:
    """Of a graph node or of its state. Beside a Param, a plain array is not trained."""
    state = node if isinstance(node, nnx.State) else nnx.state(node)
    held = jax.tree_util.tree_leaves(state, lambda each: isinstance(each, nnx.Variable))
    role: Role | None = "buffer" if any(isinstance(each, nnx.Param) for each in held) else None
    return (leaf._replace(role=role) for leaf in as_leaves(state.items()))


def variable_leaf(variable: nnx.Variable[Any]) -> Leaf:
    role: Role = "trainable" if isinstance(variable, nnx.Param) else "buffer"
    value = variable.get_value() if hasattr(type(variable), "get_value") else variable.value
    return Leaf("", value, role, transient=isinstance(variable, (nnx.RngState, nnx.Intermediate)))


def array_variables(module: nnx.Module) -> Iterator[tuple[str, nnx.Variable[Any]]]:
    """But for those of its random streams."""
    for path, node in nnx.iter_graph(module):
        if (
            isinstance(node, nnx.Variable)
            and not isinstance(node, nnx.RngState)
            and is_array(node.get_value())
        ):
            yield ".".join(map(str, path)), node


def replace_arrays(node: object, change: Callable[[Any], Any]) -> None:
    for _, each in nnx.iter_graph(node):
        if isinstance(each, nnx.Variable) and is_array(value := each.get_raw_value()):
            each.set_raw_value(change(value))


class NnxWatcher(Watcher):
    def slots(self, params: Collection[str]) -> Tensors:
        return optax_slots(getattr(self.optimizer, "opt_state", None), params)

    def live_dropout(self) -> Iterable[str]:
        for path, node in nnx.iter_graph(self.model):
            rate = getattr(node, "rate" if isinstance(node, nnx.Dropout) else "dropout_rate", 0)
            if isinstance(node, nnx.Module) and rate and getattr(node, "deterministic", None) is False:
                yield ".".join(map(str, path))
