"""Layers. Their weights have PyTorch's layout, and images have their channels first."""

from conformance.spec.layers.axes import Flatten, Gather, Mean, Reshape, Scatter, Slice, Sum, Transpose
from conformance.spec.layers.dense import (
    Embedding,
    EmbeddingBags,
    Fp8Linear,
    Learned,
    Linear,
    Positions,
    Table,
)
from conformance.spec.layers.elementwise import (
    GELU,
    Dropout,
    LeakyReLU,
    ReLU,
    Scale,
    Sigmoid,
    SiLU,
    SoftCap,
    Tanh,
)
from conformance.spec.layers.graph import (
    Branches,
    Join,
    Layer,
    Model,
    Residual,
    Shared,
    Unused,
    all_layers,
    branches_of,
    buffer_shapes,
    calls,
    output_shape,
    param_shapes,
    sparse_params,
)
from conformance.spec.layers.joins import Add, Attend, Concat, GridSample, Multiply
from conformance.spec.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from conformance.spec.layers.sequence import GRU, LSTM, Attention, Experts, Rotary
from conformance.spec.layers.spatial import (
    AdaptiveAvgPool,
    AdaptiveMaxPool,
    AvgPool,
    Conv,
    ConvTranspose,
    MaxPool,
    Resize,
)

__all__ = [
    "GELU", "GRU", "LSTM", "AdaptiveAvgPool", "AdaptiveMaxPool", "Add", "Attend", "Attention", "AvgPool",
    "BatchNorm", "Branches", "Concat", "Conv", "ConvTranspose", "Dropout", "Embedding", "EmbeddingBags",
    "Experts", "Flatten", "Fp8Linear", "Gather", "GridSample", "GroupNorm", "Join", "Layer", "LayerNorm",
    "LeakyReLU", "Learned", "Linear", "MaxPool", "Mean", "Model", "Multiply", "Positions", "RMSNorm", "ReLU",
    "Reshape", "Residual", "Resize", "Rotary", "Scale", "Scatter", "Shared", "SiLU", "Sigmoid", "Slice",
    "SoftCap", "Sum", "Table", "Tanh", "Transpose", "Unused", "all_layers", "branches_of",
    "buffer_shapes", "calls", "output_shape", "param_shapes", "sparse_params",
]  # fmt: skip
