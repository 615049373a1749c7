"""Per-sample weights that get gradients.

TorchRec sends ids and weights to the rank that holds the rows, and no gradient comes back that way. Its
means of learning weights is a feature processor, which runs on arrival and whose parameters DDP sums
over ranks. So the weights are such a parameter, and what travels with an id is the index of its weight.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.modules.feature_processor_ import FeatureProcessorsCollection, get_stride_per_key_per_rank

from conformance.spec import Arrays, Table

from ..torch.device import to_numpy


class SampleWeights(FeatureProcessorsCollection):  # type: ignore[misc]
    def __init__(self, tables: Sequence[Table], examples: int) -> None:
        super().__init__()
        self.indices: Arrays = {}  # by the name of the batch's array, and of its shape
        count = 0
        for table in tables:
            shape = examples, table.longest
            self.indices[f"{table.name}.weights"] = count + np.arange(math.prod(shape)).reshape(shape)
            count += math.prod(shape)
        self.weights = nn.Parameter(torch.zeros(count))

    def load(self, arrays: Arrays) -> None:
        """Takes the weights of the whole batch, since ids arrive from every rank."""
        with torch.no_grad():
            for name, indices in self.indices.items():
                self.weights[indices] = torch.tensor(arrays[name])

    def grads(self, arrays: Arrays) -> Arrays:
        """Of the weights whose indices these arrays hold."""
        grad = self.weights.grad
        return {} if grad is None else {name: to_numpy(grad)[arrays[name]] for name in self.indices}

    def forward(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        if not features.keys():  # this rank holds none of the tables
            return features
        return KeyedJaggedTensor(
            features.keys(),
            features.values(),
            weights=self.weights[features.weights().long()],
            lengths=features.lengths(),
            stride=features.stride(),
            stride_per_key_per_rank=get_stride_per_key_per_rank(features),
        )
