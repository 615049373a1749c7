"""Pooled embedding tables."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from conformance import spec

from .attention import Tensors


class Bags(nn.Module):
    def __init__(self, layer: spec.EmbeddingBags) -> None:
        super().__init__()
        self.specs = layer.tables
        self.layers = nn.ModuleList(
            nn.EmbeddingBag(
                t.rows,
                t.width,
                mode="sum" if t.pooling == "weighted" else t.pooling,
                sparse=t.sparse,
                padding_idx=t.padding_idx,
                scale_grad_by_freq=t.scale_grad_by_freq,
                include_last_offset=t.include_last_offset,
            )
            for t in self.specs
        )

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        features = [x]
        for table, module in zip(self.specs, self.layers, strict=True):
            ids, lengths = batch[f"{table.name}.ids"], batch[f"{table.name}.lengths"]
            used = torch.arange(table.longest, device=x.device) < lengths[:, None]
            weights = batch[f"{table.name}.weights"][used] if table.pooling == "weighted" else None
            offsets = functional.pad(lengths.cumsum(0), (1, 0))
            features.append(
                module(ids[used], offsets if table.include_last_offset else offsets[:-1], weights)
            )
        return torch.cat(features, 1)
