"""Finds where a gradient's NaN comes from."""

from typing import Any

import jax
import numpy as np

from conformance.frameworks.jax.graph import Node, ancestors, line_of
from conformance.frameworks.jax.replay import arrays, replay
from conformance.frameworks.jax.taken import Taken

_UNUSED = "in the unused branch of a where, where zero times that is NaN; make that branch's input safe"


def is_finite(value: Any) -> bool:
    return all(np.isfinite(each).all() for each in jax.tree.leaves(value))


def keeps_weights_finite(taken: Taken) -> bool:
    """As a dynamic loss scale does while it overflows."""
    return is_finite(list(arrays(taken.halted).values()))


def first_not_finite(taken: Taken) -> str:
    """Goes back from a gradient along values that are not finite, to the one whose inputs all are."""
    broken = set()

    def note(node: Node, value: Any, _: object) -> Any:
        if node.is_real and not is_finite(value):
            broken.add(node)
        return value

    replay(taken.results, hook=note)
    path = [next(each for each in taken.results if each in broken)]
    while earlier := [each for each in path[-1].inputs if each in broken]:
        path.append(earlier[0])
    # The backward of a where hands zeros to the branch that was not taken.
    factors = (each for node in path for each in node.inputs if each not in broken)
    products = ancestors(factors, lambda node: node.op not in ("mul", "div", "neg"))
    origin = f"{path[-1].op} at {line_of(path[-1])} gives NaN or infinity"
    return f"{origin} {_UNUSED}" if any(each.op == "select_n" for each in products) else origin
