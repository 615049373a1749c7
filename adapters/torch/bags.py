"""Pooled embedding tables."""

import torch
from torch import Tensor, nn

from conformance import spec

from .attention import Tensors


class Bags(nn.Module):
    def __init__(self, layer: spec.EmbeddingBags) -> None:
        super().__init__()
        self.specs = layer.tables
        self.layers = nn.ModuleList(
            nn.EmbeddingBag(t.rows, t.width, mode="mean" if t.pooling == "mean" else "sum")
            for t in self.specs
        )

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        features = [x]
        for table, module in zip(self.specs, self.layers, strict=True):
            ids, lengths = batch[f"{table.name}.ids"], batch[f"{table.name}.lengths"]
            used = torch.arange(table.longest, device=x.device) < lengths[:, None]
            weights = batch[f"{table.name}.weights"][used] if table.pooling == "weighted" else None
            features.append(module(ids[used], lengths.cumsum(0) - lengths, weights))
        return torch.cat(features, 1)
