"""TorchRec's embedding bag collections under the case's dense tower."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from conformance.spec import Case, Table

from ..torch.losses import mean_loss
from ..torch.model import Bags, Network, Tensors, build_network
from .sample_weights import SampleWeights

T = TypeVar("T")
Features = dict[str, KeyedJaggedTensor]  # by collection


class Recommender(nn.Module):
    """Pools every table, and runs the tower on the results. Gives the output and its mean loss."""

    def __init__(self, case: Case, tables: Sequence[Table]) -> None:
        super().__init__()
        self.loss = mean_loss(case.loss, torch.device("cpu"), torch.float32)
        # The tables of one collection all take weights, or none does.
        self.tables: dict[str, list[Table]] = {}
        for table in tables:
            self.tables.setdefault("weighted" if table.pooling == "weighted" else "plain", []).append(table)
        self.sparse = nn.ModuleDict(
            {kind: _collection(members, case.data.shape[0]) for kind, members in self.tables.items()}
        )
        self.tower, self._paths = build_network(case)
        for chain in [module for module in self.tower.modules() if isinstance(module, Network)]:
            for index, layer in enumerate(chain.layers):
                if isinstance(layer, Bags):
                    chain.layers[index] = _AppendPooled(layer.specs)

    def forward(self, batch: Tensors, features: Features) -> tuple[Tensor, Tensor]:
        pooled: Tensors = {}
        for kind, collection in self.sparse.items():
            pooled.update(collection(features[kind]).to_dict())
        return self.score({**batch, **pooled})

    def score(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        output = self.tower(batch["input"], batch)
        return output, self.loss(output, batch["target"])

    def of_tower(self, named: Iterable[tuple[str, T]]) -> dict[str, T]:
        """From what is named by paths in the tower, to canonical names."""
        found = dict(named)
        return {name: found[path] for name, path in self._paths.items() if path in found}


def config_name(table: Table) -> str:
    """It becomes an attribute of a ModuleDict, which rules out dots and names such as "items"."""
    return f"table_{table.name.replace('.', '_')}"


def of_table(table: Table, named: Iterable[tuple[str, Any]]) -> Any:
    """The table's entry among parameters or in a state dict, or None."""
    return next((x for path, x in named if path.endswith(f".{config_name(table)}.weight")), None)


class _AppendPooled(Bags):
    """Takes the place of torch's own bags in the tower, and finds TorchRec's results in the batch."""

    def __init__(self, tables: tuple[Table, ...]) -> None:
        nn.Module.__init__(self)
        self.specs = tables

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        return torch.cat([x, *(batch[table.name] for table in self.specs)], 1)


def _collection(tables: Sequence[Table], examples: int) -> nn.Module:
    configs = [
        EmbeddingBagConfig(
            name=config_name(table),
            feature_names=[table.name],
            num_embeddings=table.rows,
            embedding_dim=table.width,
            pooling=PoolingType.MEAN if table.pooling == "mean" else PoolingType.SUM,
        )
        for table in tables
    ]
    weighted = tables[0].pooling == "weighted"
    collection: nn.Module = EmbeddingBagCollection(configs, weighted, device=torch.device("meta"))
    if weighted:
        collection = FeatureProcessedEmbeddingBagCollection(collection, SampleWeights(tables, examples))
    return collection
