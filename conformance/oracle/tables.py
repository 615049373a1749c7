"""Embeddings and pooled tables, with the options that change their gradients."""

import math

import numpy as np

from conformance.oracle.dense import bag_mean, lookup
from conformance.oracle.formula import formula
from conformance.oracle.ops import NOWHERE, concat, first_largest, gather, rounded, scatter, where
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Array, Batch, Case, Embedding, EmbeddingBags, Model, Table
from conformance.spec.base import parts


def embedding(layer: Embedding, x: Tensor, scope: Scope) -> Tensor:
    ids = x.numpy().astype(np.int64)
    rows = _rows(layer, ids, scope)
    return rows if layer.padding_idx is None else padded(rows, rows.lift(ids[..., None] == layer.padding_idx))


@formula
def padded(rows: Tensor, is_padding: Tensor) -> Tensor:
    return where(is_padding, rows.detach(), rows)


def _rows(table: Embedding | Table, ids: Array, scope: Scope) -> Tensor:
    rows = lookup(scope.param(table.name), ids)
    if not table.scale_grad_by_freq:
        return rows
    counts = rows.lift(frequencies(table, ids)[..., None])
    return rows.derive(rows.value, (rows, lambda g: g / counts.value))


@formula
def frequencies(table: Embedding | Table, ids: Array) -> Array:
    return np.asarray(np.bincount(ids.ravel())[ids])


def looked_up(model: Model, param: str, batch: Batch) -> Array:
    """A column that says how often the batch reads each row of a table, other than as padding."""
    table = _table_of(model, param)
    rows = np.zeros((table.rows, 1))
    for arrays in (micro.arrays for micro in batch.micro_batches):
        if isinstance(table, Table):
            ids = arrays[f"{table.name}.ids"][
                np.arange(table.longest) < arrays[f"{table.name}.lengths"][:, None]
            ]
        else:
            ids = arrays["input"]
        np.add.at(rows, ids[ids != table.padding_idx], 1)
    return rows


def repeats_of_a_bag(case: Case, param: str) -> int:
    """How often one bag of a single id, with its copies, can read a row."""
    table = _table_of(case.model, param)
    if not isinstance(table, Table):
        return 0
    return table.longest * (case.data.shape[0] if table.distinct_bags else 1)


def _table_of(model: Model, param: str) -> Embedding | Table:
    tables = (part for layer in model for part in parts(layer) if isinstance(part, Embedding | Table))
    return next(each for each in tables if f"{each.name}.weight" == param)


def embedding_bags(layer: EmbeddingBags, x: Tensor, scope: Scope) -> Tensor:
    return concat([x, *(_pool(table, scope) for table in layer.tables)], -1)


def _pool(table: Table, scope: Scope) -> Tensor:
    ids, lengths = scope.batch[f"{table.name}.ids"], scope.batch[f"{table.name}.lengths"]
    given = np.arange(table.longest) < lengths[:, None]
    used, present = np.flatnonzero(given), given & (ids != table.padding_idx)
    if not given.any():  # the table still gets a gradient, of zeros, by way of an id that is not present
        used = np.zeros(1, int)
    columns = _rows(table, ids.ravel()[used], scope).T
    if not present.ravel()[used].all():
        columns = where(columns.lift(present.ravel()[used]), columns, 0)
    if table.pooling == "max":
        places = np.where(present, np.cumsum(given).reshape(ids.shape) - 1, NOWHERE)
        return bag_max(gather(columns, places), columns.lift(present)).T
    if table.pooling == "weighted":
        weights = rounded(scope.inputs[f"{table.name}.weights"], 0, table.width)
        columns = columns * gather(weights.reshape(-1), used)
    pooled = scatter(columns, used // table.longest, len(ids))
    if table.pooling == "mean":
        pooled = bag_mean(table, pooled, bag_sizes(given, present))
    return rounded(pooled.T, table.longest)


@formula
def bag_sizes(given: Array, present: Array) -> Array:
    """Padding is given, but not present."""
    return np.asarray(present.sum(1))


@formula
def bag_max(bags: Tensor, present: Tensor) -> Tensor:
    """Of (width, bag, place), with zeros where nothing is present."""
    chosen = first_largest(where(present, bags, -math.inf), -1)
    return where(chosen, bags, 0).sum(-1).reshape(*bags.shape[:-1])
