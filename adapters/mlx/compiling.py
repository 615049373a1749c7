"""mx.compile, and the evidence that it did something."""

import io
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten


class Compiled:
    """A function that reads and writes `state`, compiled as MLX's guide to training graphs does it."""

    def __init__(self, function: Callable[..., Any], state: list[Any]) -> None:
        self.state = state
        self.function = mx.compile(function, inputs=state, outputs=state)
        self.kernels: int | None = None  # fused ones in the last call's graph

    def __call__(self, *arguments: Any) -> Any:
        result = self.function(*arguments)
        self.kernels = fused_kernels([result, self.state])
        return result


def fused_kernels(tree: Any) -> int:
    """In the graph that is still to be evaluated. Without a C++ compiler MLX fuses none, and is silent."""
    graph = io.StringIO()
    mx.export_to_dot(graph, *(x for x in dict(tree_flatten(tree)).values() if isinstance(x, mx.array)))
    return graph.getvalue().count('label ="Compiled')
