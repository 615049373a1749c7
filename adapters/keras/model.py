"""The case's model, from keras.layers and the functional API."""

from collections.abc import Callable
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import keras
from keras import layers, ops

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case, buffer_shapes, param_shapes, tables_of_input

from ..graphs import slice_index
from ..layers import ON_IMAGES
from ..unsupported import translation_of
from . import custom_layers, spatial
from .variables import Arrangement, MappedVariable, Tensor, as_gru, as_it_is, as_kernel


class Network:
    """The model, which gives the output and then each mask, and the variable of each parameter and buffer."""

    def __init__(self, case: Case, *, remedied: bool) -> None:
        self._remedied = remedied
        self._shapes = param_shapes(case.model) | buffer_shapes(case.model)
        self._layers: dict[str, keras.Layer] = {}
        self._callables: dict[object, keras.Layer] = {}
        self._tied = {x.tied_to for x in spec.all_layers(case.model) if isinstance(x, spec.Linear)}
        self.masks: dict[str, Tensor] = {}
        self._inputs: dict[str, Tensor] = {}
        self.weights: dict[str, MappedVariable] = {}
        self._dtype = spec.PRECISIONS[case.precision].weights
        x = self._input("input", case.data.shape[1:], "int32" if tables_of_input(case.model) else self._dtype)
        output = self._chain(case.model, x)
        self.model = keras.Model(self._inputs, [output, *self.masks.values()] if self.masks else output)

    def _input(self, name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = keras.Input(shape, dtype=dtype, name=name)
        return self._inputs[name]

    def _chain(self, model: spec.Model, x: Tensor) -> Tensor:
        for layer in model:
            if isinstance(layer, ON_IMAGES) and len(x.shape) > 2:
                x = ops.moveaxis(self._apply(layer, ops.moveaxis(x, 1, -1)), -1, 1)
            else:
                x = self._apply(layer, x)
        return x

    def _apply(self, layer: Any, x: Tensor) -> Tensor:
        match layer:
            case spec.Residual(body, shortcut):
                return layers.Add()([self._chain(body, x), self._chain(shortcut, x)])
            case spec.Branches(branches, spec.Attend() as join):
                return self._attend(join, *(self._chain(branch, x) for branch in branches))
            case spec.Branches(branches, join):
                return translation_of(join, _JOINS)(join)([self._chain(branch, x) for branch in branches])
            case spec.Shared(body):
                return self._chain(body, x)
            case spec.Dropout(name, rate):
                shape = (None, *[1] * (len(x.shape) - 1)) if layer.whole_examples else None
                y, self.masks[name] = custom_layers.WithMask(layers.Dropout(rate, shape))(x)
                return y
            case spec.Unused(spec.Linear(tied_to=None) as unused):
                self._call(unused, keras.Input((unused.inputs,)))
                return custom_layers.Unused(self._layers[unused.name])(x)
            case spec.Unused():
                raise Unsupported("Keras builds a layer from its input's shape, and this unused one has none")
            case spec.Linear(tied_to=str(owner)):
                if not isinstance(self._layers.get(owner), layers.ReversibleEmbedding):
                    raise Unsupported("Keras ties a weight only to that of an earlier embedding")
                y = self._layers[owner](x, reverse=True)
                return self._call(layer, y) if layer.bias else y
            case spec.LeakyReLU(slope) if slope < 0:
                raise Unsupported("keras.layers.LeakyReLU refuses a slope below 0")
            case spec.Conv():
                return self._call(layer, spatial.zero_padded(layer, x))
            case spec.ConvTranspose():
                return spatial.cropped(layer, self._call(layer, x))
            case spec.Attention():
                mask = self._input("mask", x.shape[1:2], "bool")[:, None, :] if layer.padded else None
                return self._call(layer, x, value=x, attention_mask=mask, use_causal_mask=layer.causal)
            case spec.EmbeddingBags(tables):
                return layers.Concatenate()([x, *map(self._bags, tables)])
        return _WEIGHTLESS[type(layer)](layer, x) if type(layer) in _WEIGHTLESS else self._call(layer, x)

    def _call(self, c: Any, x: Tensor, **arguments: Any) -> Tensor:
        """Makes a layer that has weights, which Keras creates on the first call. Or reuses a shared one."""
        if c in self._callables:
            return self._callables[c](x, **arguments)
        make, arrange, roles = translation_of(c, _WEIGHTED)
        tied = make is _embedding and c.name in self._tied
        self._layers[c.name] = layer = _tied_embedding(c, self._remedied) if tied else make(c)
        frozen = isinstance(c, spec.BatchNorm) and c.frozen
        self._callables[c] = custom_layers.Evaluating(layer) if frozen else layer
        y = self._callables[c](x, **arguments)
        for role, attribute in roles.items():
            if (name := f"{c.name}.{role}") in self._shapes:
                self.weights[name] = MappedVariable(attrgetter(attribute)(layer), self._shapes[name], arrange)
        return y

    def _attend(self, join: spec.Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        length, masks = q.shape[1], []
        if join.padded:
            masks.append(self._input("mask", (length,), "bool")[:, None, None, :])
        if join.packed:
            documents = self._input("documents", (length,), "int32")
            masks.append(ops.equal(documents[:, None, :, None], documents[:, None, None, :]))
        if join.window:
            positions = ops.arange(length)
            masks.append(ops.less(ops.abs(positions[:, None] - positions), join.window)[None, None])
        mask = reduce(ops.logical_and, masks) if masks else None
        return layers.Reshape((length, -1))(
            ops.dot_product_attention(q, k, v, mask=mask, is_causal=join.causal)
        )

    def _bags(self, table: spec.Table) -> Tensor:
        rows = self._call(table, self._input(f"{table.name}.ids", (table.longest,), "int32"))
        lengths = self._input(f"{table.name}.lengths", (), "int32")[:, None]
        weights = ops.cast(ops.less(ops.arange(table.longest), lengths), rows.dtype)
        if table.pooling == "weighted":
            weights *= self._input(f"{table.name}.weights", (table.longest,), self._dtype)
        sums = ops.sum(rows * weights[:, :, None], 1)
        return sums / ops.cast(ops.maximum(lengths, 1), sums.dtype) if table.pooling == "mean" else sums


_WEIGHTLESS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    spec.MaxPool: spatial.max_pool,
    spec.AvgPool: spatial.avg_pool,
    spec.AdaptiveAvgPool: spatial.adaptive_avg_pool,
    spec.ReLU: lambda _, x: layers.ReLU()(x),
    spec.LeakyReLU: lambda c, x: layers.LeakyReLU(c.slope)(x),
    spec.GELU: lambda c, x: layers.Activation(partial(keras.activations.gelu, approximate=c.tanh))(x),
    spec.SiLU: lambda _, x: layers.Activation("silu")(x),
    spec.Tanh: lambda _, x: layers.Activation("tanh")(x),
    spec.Sigmoid: lambda _, x: layers.Activation("sigmoid")(x),
    spec.Flatten: lambda _, x: layers.Flatten()(x),
    spec.Scale: lambda c, x: x * c.factor,
    spec.SoftCap: lambda c, x: c.cap * ops.tanh(x / c.cap),
    spec.Reshape: lambda c, x: ops.reshape(x, (-1, *c.output_shape((1, *x.shape[1:]))[1:])),
    spec.Transpose: lambda c, x: ops.swapaxes(x, c.first, c.second),
    spec.Slice: lambda c, x: x[slice_index(c, len(x.shape))],
    spec.Mean: lambda c, x: ops.mean(x, c.axis),
    spec.Sum: lambda c, x: ops.sum(x, c.axis),
}
_JOINS: dict[type, Callable[[Any], keras.Layer]] = {
    spec.Add: lambda _: layers.Add(),
    spec.Multiply: lambda _: layers.Multiply(),
    spec.Concat: lambda c: layers.Concatenate(c.axis),
}


# Weights start as zeros: they are overwritten, and on JAX each random shape costs a compilation.
def _linear(c: spec.Linear) -> keras.Layer:
    if c.tied_to:
        return custom_layers.Bias()
    return layers.Dense(c.outputs, use_bias=c.bias, kernel_initializer="zeros")


def _embedding(c: spec.Embedding | spec.Table) -> keras.Layer:
    return layers.Embedding(c.rows, c.width, embeddings_initializer="zeros")


def _tied_embedding(c: spec.Embedding | spec.Table, remedied: bool) -> keras.Layer:
    remedies = {"reverse_dtype": keras.config.dtype_policy().compute_dtype} if remedied else {}
    return layers.ReversibleEmbedding(c.rows, c.width, embeddings_initializer="zeros", **remedies)


def _positions(c: spec.Positions) -> keras.Layer:
    return custom_layers.Positions(layers.Embedding(c.length, c.width, embeddings_initializer="zeros"))


def _attention(c: spec.Attention) -> keras.Layer:
    return layers.MultiHeadAttention(c.heads, c.width // c.heads, kernel_initializer="zeros")


def _recurrent(kind: type, c: spec.LSTM | spec.GRU) -> keras.Layer:
    return kind(c.hidden, return_sequences=True, kernel_initializer="zeros", recurrent_initializer="zeros")


_KERNEL = {"weight": "kernel", "bias": "bias"}
_NORM = {"weight": "gamma", "bias": "beta"}
_CELL = {"weight_ih": "cell.kernel", "weight_hh": "cell.recurrent_kernel", "bias": "cell.bias"}
_PROJECTIONS = {
    f"{ours}.{role}": f"{theirs}_dense.{attribute}"
    for ours, theirs in {"query": "query", "key": "key", "value": "value", "out": "output"}.items()
    for role, attribute in _KERNEL.items()
}

# How to make the layer, how its arrays are arranged, and the attribute that holds each.
_WEIGHTED: dict[type, tuple[Callable[[Any], keras.Layer], Arrangement, dict[str, str]]] = {
    spec.Linear: (_linear, as_kernel, _KERNEL),
    spec.Conv: (spatial.conv, as_kernel, _KERNEL),
    spec.ConvTranspose: (spatial.conv_transpose, as_kernel, _KERNEL),
    spec.Embedding: (_embedding, as_it_is, {"weight": "embeddings"}),
    spec.Table: (_embedding, as_it_is, {"weight": "embeddings"}),
    spec.Positions: (_positions, as_it_is, {"weight": "layer.embeddings"}),
    spec.Learned: (lambda c: custom_layers.Learned(c.shape), as_it_is, {"weight": "weight"}),
    spec.Attention: (_attention, as_kernel, _PROJECTIONS),
    spec.LSTM: (partial(_recurrent, layers.LSTM), as_kernel, _CELL),
    spec.GRU: (partial(_recurrent, layers.GRU), as_gru, _CELL),
    spec.BatchNorm: (
        lambda c: layers.BatchNormalization(momentum=1 - c.momentum, epsilon=c.eps),
        as_it_is,
        _NORM | {"running_mean": "moving_mean", "running_var": "moving_variance"},
    ),
    spec.LayerNorm: (lambda c: layers.LayerNormalization(epsilon=c.eps), as_it_is, _NORM),
    spec.RMSNorm: (lambda c: layers.RMSNormalization(epsilon=c.eps), as_it_is, {"weight": "scale"}),
    spec.GroupNorm: (lambda c: layers.GroupNormalization(c.groups, epsilon=c.eps), as_it_is, _NORM),
}
