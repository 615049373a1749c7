"""A mixture of experts: tokens sorted by expert, and one `grouped_mm` for each of the two projections."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from conformance import spec


class Stacked(nn.Module):
    """One linear layer for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(experts, outputs, inputs))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The first `counts[0]` rows are the first expert's, and so on."""
        device = rows.device.type  # autocast leaves `grouped_mm` alone, so its users cast
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        held = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        rows, weight = rows.to(dtype), held.to(dtype)
        is_unaligned = any(size * dtype.itemsize % 16 for size in weight.shape[1:])
        if dtype == torch.float64 or is_unaligned or 1 not in weight.stride()[1:]:
            # It refuses these, and its users fall back to a loop.
            return torch.cat([*map(functional.linear, torch.split(rows, counts.tolist()), weight)])
        return functional.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))


class Experts(nn.Module):
    def __init__(self, layer: spec.Experts) -> None:
        super().__init__()
        self.spec = layer
        self.router = nn.Linear(layer.width, layer.experts, bias=False)
        self.gate_up = Stacked(layer.experts, layer.width, 2 * layer.hidden)
        self.down = Stacked(layer.experts, layer.hidden, layer.width)
        self.penalty = torch.empty(0)  # of the last forward pass

    def forward(self, x: Tensor) -> Tensor:
        layer, tokens = self.spec, x.flatten(0, -2)
        probabilities = self.router(tokens).softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))
        gates, chosen = probabilities.topk(layer.top_k)
        if layer.normalized:
            gates = gates / gates.sum(-1, keepdim=True)
        counts = functional.one_hot(chosen.flatten(), layer.experts).sum(0)
        if layer.balance:
            self.penalty = (
                layer.balance * layer.experts * (counts * probabilities.mean(0)).sum() / len(tokens)
            )
        order = chosen.flatten().argsort(stable=True)
        rows = self.through_experts(tokens[order // layer.top_k], counts)
        weighted: Tensor = rows[order.argsort()].view(*chosen.shape, -1) * gates[..., None]
        return weighted.sum(1).to(rows.dtype).view_as(x)

    def through_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        gate, up = self.gate_up(rows, counts).chunk(2, -1)
        output: Tensor = self.down(functional.silu(gate) * up, counts)
        return output
