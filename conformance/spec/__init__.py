"""Cases and records as plain data, with no framework in them."""

from conformance.spec.base import Shape, features
from conformance.spec.batch import Batch, MicroBatch, injected
from conformance.spec.case import Case, Data, Start
from conformance.spec.layers import (
    GELU,
    GRU,
    LSTM,
    AdaptiveAvgPool,
    Attention,
    AvgPool,
    BatchNorm,
    Conv,
    ConvTranspose,
    Embedding,
    EmbeddingBags,
    Flatten,
    GroupNorm,
    Layer,
    LayerNorm,
    LeakyReLU,
    Linear,
    MaxPool,
    Model,
    Positions,
    ReLU,
    Residual,
    RMSNorm,
    Sigmoid,
    SiLU,
    Table,
    Tanh,
    Unused,
    all_layers,
    buffer_shapes,
    param_shapes,
)
from conformance.spec.loop import (
    ClipNorm,
    ClipValue,
    Cosine,
    Group,
    Injection,
    Layout,
    LossScaler,
    Resume,
    Schedule,
    StepDecay,
    Warmup,
)
from conformance.spec.losses import MSE, BCEWithLogits, CrossEntropy, Huber, Loss
from conformance.spec.optimizers import (
    ASGD,
    LAMB,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    Muon,
    NAdam,
    Optimizer,
    RAdam,
    RMSprop,
    RowwiseAdagrad,
    Rprop,
    SparseAdam,
)
from conformance.spec.precision import PRECISIONS, numpy_dtype
from conformance.spec.record import Array, Arrays, State, StepResult
from conformance.spec.windows import same_padding

__all__ = [
    "ASGD", "GELU", "GRU", "LAMB", "LSTM", "MSE", "PRECISIONS", "SGD", "Adadelta", "Adafactor", "Adagrad",
    "Adam", "AdamW", "Adamax", "AdaptiveAvgPool", "Array", "Arrays", "Attention", "AvgPool",
    "BCEWithLogits", "Batch", "BatchNorm", "Case", "ClipNorm", "ClipValue", "Conv", "ConvTranspose",
    "Cosine", "CrossEntropy", "Data", "Embedding", "EmbeddingBags", "Flatten", "Group", "GroupNorm",
    "Huber", "Injection", "Layer", "LayerNorm", "Layout", "LeakyReLU", "Linear", "Lion", "Loss",
    "LossScaler", "MaxPool", "MicroBatch", "Model", "Muon", "NAdam", "Optimizer", "Positions", "RAdam",
    "RMSNorm", "RMSprop", "ReLU", "Residual", "Resume", "RowwiseAdagrad", "Rprop", "Schedule", "Shape",
    "SiLU", "Sigmoid", "SparseAdam", "Start", "State", "StepDecay", "StepResult", "Table", "Tanh", "Unused",
    "Warmup", "all_layers", "buffer_shapes", "features", "injected", "numpy_dtype", "param_shapes",
    "same_padding",
]  # fmt: skip
