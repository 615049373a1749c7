"""Pooled embedding tables under a dense tower, as in recommendation models."""

from collections.abc import Iterator

from conformance import spec
from conformance.cases.nets import Net
from conformance.cases.optimizers import FRESH
from conformance.spec import Case, Data

_SGD = spec.SGD(lr=0.5)
_TOWER = (spec.Group("tower*", _SGD),)

# Widths are multiples of 8, since sharded kernels take columns four at a time.
_TABLES = {
    "sum": (spec.Table("users", 37, 8), spec.Table("items", 11, 16)),
    "mean": (spec.Table("users", 37, 8, "mean"), spec.Table("items", 11, 16, "mean")),
    "weighted": (spec.Table("users", 37, 8, "weighted"), spec.Table("items", 11, 16, "weighted")),
    "variable-batch": (
        spec.Table("users", 37, 8, distinct_bags=3),
        spec.Table("items", 11, 16, distinct_bags=9),
    ),
}


def _net(tables: tuple[spec.Table, ...]) -> Net:
    features = 7 + sum(table.width for table in tables)
    bottom = spec.Linear("tower1", 5, 7), spec.Tanh()
    top = spec.Linear("tower2", features, 9), spec.Tanh(), spec.Linear("tower3", 9, 1)
    return Net((*bottom, spec.EmbeddingBags(tables), *top), Data((12, 5)), spec.BCEWithLogits())


def cases() -> Iterator[Case]:
    for label, tables in _TABLES.items():
        net, steps = _net(tables), 4 if label == "variable-batch" else 3
        yield net.case(f"bags/{label}-sgd", optimizer=_SGD, steps=steps)
        for name, shards in (("rowwise-adagrad", 1), ("half-row-adagrad", 2)):
            optimizer = spec.RowwiseAdagrad(lr=0.1, column_shards=shards)
            yield net.case(f"bags/{label}-{name}", optimizer=optimizer, groups=_TOWER, steps=steps)
    net = _net(_TABLES["sum"])
    yield net.case("bags/sum-adamw", optimizer=spec.AdamW(lr=0.01))
    fresh = spec.RowwiseAdagrad(lr=0.1, eps=1e-3)
    yield net.case("bags/fresh-rowwise-adagrad", optimizer=fresh, groups=_TOWER, start=FRESH)
