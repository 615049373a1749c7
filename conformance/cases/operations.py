"""The operations in which frameworks have had gradient bugs, and products in fp8."""

from collections.abc import Iterator
from functools import partial

from conformance import spec
from conformance.cases.nets import Net
from conformance.spec import Case, Conv, Data, Fp8Linear, GridSample, Linear, Resize, Scatter, Table, Tanh


def _net(data: Data, *layers: spec.Layer) -> Net:
    return Net(layers, data, spec.MSE())


def _after_conv(layer: spec.Layer, *size: int) -> Net:
    return _net(Data((3, 2, *size)), Conv("conv", 2, 3, (1,) * len(size)), layer)


def _resized(method: str, **options: bool) -> Net:
    """One axis shrinks and one grows. No new cell lies on the boundary of two old ones."""
    return _after_conv(Resize((4, 8), method, **options), 11, 5)  # type: ignore[arg-type]


def _warped(join: GridSample) -> Net:
    """About half of the points lie outside the image, and some beyond its first reflection."""
    grid = Conv("grid", 3, 2, (2, 3)), spec.Scale(1.5), spec.Transpose(1, 2), spec.Transpose(2, 3)
    return _net(Data((3, 3, 5, 7)), spec.Branches(((), grid), join))


# The edges of a graph. Node 2 sends nothing and node 3 gets nothing.
_FROM, _TO = (4, 0, 1, 4, 3, 0, 4, 1, 3), (0, 2, 2, 1, 2, 4, 2, 0, 4)


def _messages(reduce: str) -> Net:
    scatter = Scatter(_TO, 5, reduce)  # type: ignore[arg-type]
    return _net(Data((3, 5, 7)), spec.Gather(_FROM), Linear("fc", 7, 3), scatter)


def _pooled(*tables: Table) -> Net:
    features = 3 + sum(table.width for table in tables)
    return _net(Data((12, 3)), spec.EmbeddingBags(tables), Linear("fc", features, 3))


def _fp8_mlp(history: int) -> Net:
    """Sizes are multiples of 16, which a GPU's kernels ask for."""
    layer = partial(Fp8Linear, history=history)
    return _net(Data((16, 16)), layer("fc1", 16, 32), Tanh(), layer("fc2", 32, 16, bias=False))


_FRAMES, _SCORES = (Linear("fc", 7, 5),), (Linear("fc", 7, 5), spec.Scale(2.0))

_NETS: dict[str, Net] = {
    "pool/adaptive-max": _after_conv(spec.AdaptiveMaxPool((3, 4)), 7, 5),
    "pool/adaptive-max-tiling": _after_conv(spec.AdaptiveMaxPool((2, 1, 3)), 4, 3, 6),
    "resize/nearest": _resized("nearest"),
    "resize/nearest-boundary": _after_conv(Resize((22,), "nearest"), 26),  # 11 × 26 / 22 is whole
    "resize/linear": _resized("linear"),
    "resize/corners": _resized("linear", align_corners=True),
    "resize/antialias": _resized("linear", antialias=True),
    "resize/one-column": _after_conv(Resize((3, 1), antialias=True), 5, 7),
    "resize/cubic": _resized("cubic"),
    "resize/cubic-antialias": _resized("cubic", antialias=True),
    "grid/zeros": _warped(GridSample()),
    "grid/border-corners": _warped(GridSample("border", align_corners=True)),
    "grid/reflection": _warped(GridSample("reflection")),
    "grid/reflection-corners": _warped(GridSample("reflection", align_corners=True)),
    "scatter/sum": _messages("sum"),
    "scatter/mean": _messages("mean"),
    "scatter/max": _messages("max"),
    "scatter/ties": _net(Data((5, 7, 9), whole_numbers=True), Scatter(_TO, 5, "max", -1), Linear("fc", 5, 3)),
    "loss/ctc": Net(_FRAMES, Data((7, 9, 7), micro_batches=(4, 3)), spec.CTC(blank=4)),
    "loss/ctc-impossible": Net(_FRAMES, Data((5, 9, 7)), spec.CTC(zero_infinity=True)),
    "loss/margin": Net(_SCORES, Data((11, 7)), spec.MultiMargin()),
    "loss/margin-squared-weighted": Net(
        _SCORES, Data((11, 7)), spec.MultiMargin(0.7, squared=True, class_weights=(0.5, 2.0, 1.0, 3.0, 0.25))
    ),
    "loss/triplet": Net(_FRAMES, Data((11, 3, 7)), spec.Triplet(margin=0.5, eps=0.01)),
    "tables/max": _pooled(Table("users", 11, 5, "max"), Table("items", 7, 3, "max", padding_idx=2)),
    "tables/padding": _pooled(
        Table("users", 11, 5, "mean", padding_idx=3, include_last_offset=True),
        Table("items", 7, 3, "weighted", padding_idx=0),
    ),
    "tables/by-frequency": _pooled(Table("users", 11, 5, scale_grad_by_freq=True)),
    "tables/sparse": _pooled(Table("users", 37, 5, "mean", sparse=True, padding_idx=3)),
    "tables/embedding-options": _net(
        Data((6, 5)), spec.Embedding("table", 11, 5, padding_idx=3, scale_grad_by_freq=True), Tanh()
    ),
    "fp8/current": _fp8_mlp(history=0),
}


def cases() -> Iterator[Case]:
    yield from (net.case(name, steps=2) for name, net in _NETS.items())
    # The first step clamps much of its input. The last has only magnitudes that the run itself has seen.
    yield _fp8_mlp(history=3).case("fp8/delayed", steps=4)
