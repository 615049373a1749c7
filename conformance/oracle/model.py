"""The forward pass: one formula per kind of layer."""

from collections.abc import Callable
from typing import Any

from conformance import spec
from conformance.oracle import dense, norms, sequence, spatial
from conformance.oracle.formula import formula
from conformance.oracle.ops import rounded, sigmoid, tanh
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor


def forward(model: spec.Model, x: Tensor, scope: Scope) -> Tensor:
    for layer in model:
        x = _LAYERS[type(layer)](layer, x, scope)
    return x


@formula
def residual(layer: spec.Residual, x: Tensor, scope: Scope) -> Tensor:
    return rounded(forward(layer.body, x, scope) + forward(layer.shortcut, x, scope))


_LAYERS: dict[type, Callable[[Any, Tensor, Scope], Tensor]] = {
    spec.Linear: dense.linear,
    spec.Embedding: dense.embedding,
    spec.EmbeddingBags: dense.embedding_bags,
    spec.Positions: dense.positions,
    spec.Conv: spatial.conv,
    spec.ConvTranspose: spatial.conv_transpose,
    spec.MaxPool: lambda layer, x, _: spatial.max_pool(layer, x),
    spec.AvgPool: lambda layer, x, _: spatial.avg_pool(layer, x),
    spec.AdaptiveAvgPool: lambda layer, x, _: spatial.adaptive_avg_pool(layer, x),
    spec.BatchNorm: norms.batch_norm,
    spec.LayerNorm: norms.layer_norm,
    spec.RMSNorm: norms.rms_norm,
    spec.GroupNorm: norms.group_norm,
    spec.Attention: sequence.attention,
    spec.LSTM: sequence.lstm,
    spec.GRU: sequence.gru,
    spec.ReLU: lambda _, x, __: dense.relu(x),
    spec.LeakyReLU: lambda layer, x, _: dense.leaky_relu(layer, x),
    spec.GELU: lambda layer, x, _: dense.gelu(layer, x),
    spec.SiLU: lambda _, x, __: dense.silu(x),
    spec.Tanh: lambda _, x, __: rounded(tanh(x)),
    spec.Sigmoid: lambda _, x, __: rounded(sigmoid(x)),
    spec.Flatten: lambda _, x, __: dense.flatten(x),
    spec.Residual: residual,
    spec.Unused: lambda _, x, __: x,
}
