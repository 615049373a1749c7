"""The forward pass: one formula per kind of layer."""

from collections.abc import Callable
from typing import Any

from conformance import spec
from conformance.oracle import (
    attention,
    axes,
    dense,
    dropout,
    experts,
    fp8,
    indexing,
    norms,
    sampling,
    sequence,
    spatial,
    tables,
)
from conformance.oracle.formula import formula
from conformance.oracle.ops import rounded, rounded_gradient, sigmoid, tanh
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor


def forward(model: spec.Model, x: Tensor, scope: Scope) -> Tensor:
    for layer in model:
        x = _LAYERS[type(layer)](layer, x, scope)
    return x


@formula
def residual(layer: spec.Residual, x: Tensor, scope: Scope) -> Tensor:
    return rounded(forward(layer.body, x, scope) + forward(layer.shortcut, x, scope))


def branches(layer: spec.Branches, x: Tensor, scope: Scope) -> Tensor:
    # The input's gradient is a sum over the branches. Ids have none, and ties have to stay ties.
    x = rounded_gradient(x, len(layer.branches))
    return _JOINS[type(layer.join)](layer.join, [forward(each, x, scope) for each in layer.branches], scope)


@formula
def shared(layer: spec.Shared, x: Tensor, scope: Scope) -> Tensor:
    return forward(layer.body, x, scope)


_JOINS: dict[type, Callable[[Any, list[Tensor], Scope], Tensor]] = {
    spec.Add: lambda _, parts, __: axes.added(parts),
    spec.Multiply: lambda _, parts, __: axes.multiplied(parts),
    spec.Concat: lambda join, parts, _: axes.concatenated(join, parts),
    spec.Attend: attention.attend,
    spec.GridSample: lambda join, parts, _: sampling.grid_sample(join, *parts),
}
_LAYERS: dict[type, Callable[[Any, Tensor, Scope], Tensor]] = {
    spec.Linear: dense.linear,
    spec.Fp8Linear: fp8.linear,
    spec.Embedding: tables.embedding,
    spec.EmbeddingBags: tables.embedding_bags,
    spec.Positions: dense.positions,
    spec.Learned: dense.learned,
    spec.Conv: spatial.conv,
    spec.ConvTranspose: spatial.conv_transpose,
    spec.MaxPool: lambda layer, x, _: spatial.max_pool(layer, x),
    spec.AvgPool: lambda layer, x, _: spatial.avg_pool(layer, x),
    spec.AdaptiveAvgPool: lambda layer, x, _: spatial.adaptive_avg_pool(layer, x),
    spec.AdaptiveMaxPool: lambda layer, x, _: sampling.adaptive_max_pool(layer, x),
    spec.Resize: lambda layer, x, _: sampling.resize(layer, x),
    spec.BatchNorm: norms.batch_norm,
    spec.LayerNorm: norms.layer_norm,
    spec.RMSNorm: norms.rms_norm,
    spec.GroupNorm: norms.group_norm,
    spec.Attention: attention.attention,
    spec.Rotary: lambda layer, x, _: attention.rotary(layer, x),
    spec.Experts: experts.experts,
    spec.LSTM: sequence.lstm,
    spec.GRU: sequence.gru,
    spec.ReLU: lambda _, x, __: dense.relu(x),
    spec.LeakyReLU: lambda layer, x, _: dense.leaky_relu(layer, x),
    spec.GELU: lambda layer, x, _: dense.gelu(layer, x),
    spec.SiLU: lambda _, x, __: dense.silu(x),
    spec.Tanh: lambda _, x, __: rounded(tanh(x)),
    spec.Sigmoid: lambda _, x, __: rounded(sigmoid(x)),
    spec.Scale: lambda layer, x, _: rounded(x * layer.factor),
    spec.SoftCap: lambda layer, x, _: dense.soft_cap(x, layer.cap),
    spec.Dropout: dropout.dropout,
    spec.Flatten: lambda _, x, __: dense.flatten(x),
    spec.Reshape: lambda layer, x, _: x.reshape(*layer.output_shape(x.shape)),
    spec.Transpose: lambda layer, x, _: x.swap(layer.first, layer.second),
    spec.Slice: lambda layer, x, _: axes.sliced(layer, x),
    spec.Gather: lambda layer, x, _: indexing.gathered(layer, x),
    spec.Scatter: lambda layer, x, _: indexing.scattered(layer, x),
    spec.Mean: lambda layer, x, _: axes.averaged(layer, x),
    spec.Sum: lambda layer, x, _: axes.summed(layer, x),
    spec.Residual: residual,
    spec.Branches: branches,
    spec.Shared: shared,
    spec.Unused: lambda _, x, __: x,
}
