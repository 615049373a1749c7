"""A mixture of experts, with one `gather_mm` for each of the two projections."""

from typing import Any

import mlx.core as mx
import mlx.nn

from conformance import spec

nn: Any = mlx.nn


def build_experts(layer: spec.Experts) -> Any:
    module = nn.Module()
    module.router = nn.Linear(layer.width, layer.experts, bias=False)
    for role in ("gate_up", "down"):
        module[role] = nn.Module()
        module[role].weight = mx.zeros(layer.param_shapes()[f"{layer.name}.{role}.weight"])
    return module


def through_experts(layer: spec.Experts, module: Any, x: mx.array) -> tuple[mx.array, mx.array]:
    """The output, and the balancing loss."""
    tokens = x.flatten(0, -2)
    probabilities = mx.softmax(module.router(tokens), -1, precise=True)
    chosen = mx.stop_gradient(mx.argpartition(-probabilities, layer.top_k - 1, -1)[:, : layer.top_k])
    gates = mx.take_along_axis(probabilities, chosen, -1)
    if layer.normalized:
        gates = gates / gates.sum(-1, keepdims=True)

    def project(rows: mx.array, stacked: Any) -> mx.array:
        return mx.gather_mm(rows, stacked.weight.swapaxes(1, 2), rhs_indices=chosen)

    gate, up = project(tokens[:, None, None], module.gate_up).split(2, -1)
    rows = project(nn.silu(gate) * up, module.down).squeeze(-2)
    shares = mx.equal(chosen[..., None], mx.arange(layer.experts)).astype(x.dtype).sum(1).mean(0)
    imbalance = layer.experts * (shares * probabilities.mean(0)).sum()
    return (rows * gates[..., None]).sum(1).reshape(x.shape), layer.balance * imbalance
