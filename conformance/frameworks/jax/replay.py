"""Computes some nodes of a graph again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from conformance.frameworks.jax.graph import Node, ancestors
from conformance.frameworks.jax.operations import compute, local, on_one_device, widened
from conformance.frameworks.trial import CannotRun

Values = Mapping[Node, Any]
Hook = Callable[[Node, Any, Sequence[Any]], Any]  # takes a node, its value and its inputs', and gives a value
NOTHING: Mapping[Node, Any] = MappingProxyType({})


def replay(
    wanted: Iterable[Node],
    *,
    wide: bool = False,
    given: Values = NOTHING,
    instead: Mapping[Node, Node] = NOTHING,
    hook: Hook | None = None,
) -> dict[Node, Any]:
    """A node in `given` has that value, and one in `instead` has the other's, which is an input."""
    wanted, is_plain = set(wanted), not (wide or given or instead or hook)

    def is_known(node: Node) -> bool:
        return node in given or node in instead or (node.value is not None and (is_plain or node.is_fixed))

    order = ancestors(wanted, is_known)
    last_uses = {each: node for node in order if not is_known(node) for each in node.inputs}
    values: dict[Node, Any] = {}
    with on_one_device(wide=wide):
        for node in order:
            inputs = [] if is_known(node) else [values[each] for each in node.inputs]
            if is_known(node):
                own = instead.get(node, node)
                value = jax.tree.map(widened if wide else local, given.get(own, own.value))
                value = np.asarray(value) if isinstance(value, np.generic) else value
            else:
                value = _computed(node, inputs, wide=wide)
            values[node] = hook(node, value, inputs) if hook else value
            for each in set(node.inputs) - wanted:
                if last_uses.get(each) is node:
                    del values[each]
    return values


def arrays(wanted: Iterable[Node], **options: Any) -> dict[Node, Any]:
    return {node: np.asarray(value) for node, value in replay(wanted, **options).items()}


def _computed(node: Node, inputs: Sequence[Any], *, wide: bool) -> Any:
    try:
        value = compute(node, inputs, wide=wide)
    except Exception as error:
        if not wide:
            raise
        raise CannotRun(f"{node.op} has no float64 kernel") from error
    if wide and any(widened(each) is not each for each in jax.tree.leaves(value)):
        raise CannotRun(f"{node.op} has no float64 kernel")
    return value
