"""Pooled embedding tables under a dense tower, as in recommendation models."""

from collections.abc import Iterator

from conformance.cases.nets import Net
from conformance.cases.optimizers import FRESH
from conformance.spec import (
    SGD,
    AdamW,
    BCEWithLogits,
    Case,
    Data,
    EmbeddingBags,
    Group,
    Linear,
    RowwiseAdagrad,
    Table,
    Tanh,
)

_SGD = SGD(lr=0.5)
_TOWER = (Group("tower*", _SGD),)

# Widths are multiples of 8, since sharded kernels take columns four at a time.
_TABLES = {
    "sum": (Table("users", 37, 8), Table("items", 11, 16)),
    "mean": (Table("users", 37, 8, "mean"), Table("items", 11, 16, "mean")),
    "weighted": (Table("users", 37, 8, "weighted"), Table("items", 11, 16, "weighted")),
    "variable-batch": (Table("users", 37, 8, distinct_bags=3), Table("items", 11, 16, distinct_bags=9)),
}


def _net(tables: tuple[Table, ...]) -> Net:
    features = 7 + sum(table.width for table in tables)
    bottom = Linear("tower1", 5, 7), Tanh()
    top = Linear("tower2", features, 9), Tanh(), Linear("tower3", 9, 1)
    return Net((*bottom, EmbeddingBags(tables), *top), Data((12, 5)), BCEWithLogits())


def cases() -> Iterator[Case]:
    for label, tables in _TABLES.items():
        net, steps = _net(tables), 4 if label == "variable-batch" else 3
        yield net.case(f"bags/{label}-sgd", optimizer=_SGD, steps=steps)
        for name, shards in (("rowwise-adagrad", 1), ("half-row-adagrad", 2)):
            optimizer = RowwiseAdagrad(lr=0.1, column_shards=shards)
            yield net.case(f"bags/{label}-{name}", optimizer=optimizer, groups=_TOWER, steps=steps)
    net = _net(_TABLES["sum"])
    yield net.case("bags/sum-adamw", optimizer=AdamW(lr=0.01))
    fresh = RowwiseAdagrad(lr=0.1, eps=1e-3)
    yield net.case("bags/fresh-rowwise-adagrad", optimizer=fresh, groups=_TOWER, start=FRESH)
