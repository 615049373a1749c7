"""Draws a model, each layer to fit the output of the one before."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import partial
from string import ascii_lowercase
from typing import Any

from conformance import spec
from conformance.curation.fuzz.arguments import built, one_of
from conformance.curation.fuzz.choices import Picker
from conformance.spec import Layer, Model, Shape
from conformance.spec.layers import output_shape, param_shapes

PLACES = 5  # for layers in a model. Those in a branch come on top
_PRODUCTS = spec.Linear, spec.Conv, spec.ConvTranspose, spec.Attention
_LONGEST_LOOP = 33  # the oracle runs a recurrent layer position by position


@dataclass(frozen=True)
class Site:
    """Where a layer is to go."""

    pick: Picker
    name: str
    shape: Shape  # of its input
    room: int  # about how many elements its output may have

    def size(self, name: str, axis: int = -1) -> int:
        """A new length for an axis, which keeps both the output and a weight in bounds."""
        length = self.shape[axis]
        most = min(self.room * length // math.prod(self.shape), 4 * self.room // length)
        return self.pick.size(name, max(most, 4))

    def axis(self, name: str = "axis") -> int:
        return int(self.pick(name, *range(len(self.shape) - 1, 0, -1)))

    def divisor(self, name: str, of: int) -> int:
        return self.pick(name, *(n for n in dict.fromkeys((1, 2, 3, 4, 8, of)) if of % n == 0))

    def inner(self, name: str) -> "Site":
        return replace(self, pick=self.pick.within(name), name=f"{self.name}{name}".lstrip(ascii_lowercase))


def model(pick: Picker, shape: Shape, room: int, *, with_product: bool) -> Model:
    layers = _lookup(Site(pick.within("first"), "table", shape, room))
    for place in range(PLACES):
        site = Site(pick.within(f"layer{place}"), str(place), output_shape(layers, shape), room)
        # Short models are quick, and their bound is tight.
        if place == 0 or site.pick.once_in(place + 1, "present"):
            layers += _layer(site, _LAYERS | _GRAPHS)
    site = Site(pick.within("head"), "head", output_shape(layers, shape), room)
    lacks_product = with_product and not any(isinstance(layer, _PRODUCTS) for layer in layers)
    if site.pick.once_in(4, "present") or lacks_product or not used_params(layers):
        match layers:
            case (spec.Embedding(name, rows, width), *_) if width == site.shape[-1] and pick.once_in(
                2, "tied"
            ):
                return (*layers, spec.Linear("head", width, rows, tied_to=name))
        return (*layers, _linear(site))
    return layers


def used_params(layers: Model) -> list[str]:
    return list(param_shapes(tuple(layer for layer in layers if not isinstance(layer, spec.Unused))))


def _lookup(site: Site) -> Model:
    pick, rank = site.pick, len(site.shape)
    kinds = [None] * 10 + [spec.Embedding] * 2 * (rank < 4) + [spec.EmbeddingBags] * 2 * (rank == 2)
    if (kind := one_of(pick, "lookup", *kinds)) is None:
        return ()
    width = pick.size("table/width", max(site.room // math.prod(site.shape), 4))
    rows = pick.size("table/rows", min(4 * site.room // width, 4097))
    table = {"name": "table", "rows": rows, "width": width}
    table["padding_idx"] = pick("table/padding_idx", None, None, 0, rows - 1)
    if kind is spec.Embedding:
        return (built(pick, spec.Embedding, **table),)
    longest, distinct = pick.size("table/longest", 17), pick("table/distinct_bags", None, None, 2)
    return (spec.EmbeddingBags((built(pick, spec.Table, **table, longest=longest, distinct_bags=distinct),)),)


def _layer(site: Site, makers: "_Makers") -> Model:
    fitting = [(name, share) for name, (ranks, share, _) in makers.items() if len(site.shape) in ranks]
    kind = site.pick("kind", None, *(name for name, share in fitting for _ in range(share)))
    made = makers[kind][2](replace(site, pick=site.pick.within(kind), name=kind + site.name)) if kind else ()
    return made if isinstance(made, tuple) else (made,)


def _plain(kind: type[Any], site: Site) -> Layer:
    return built(site.pick, kind)  # type: ignore[no-any-return]


def _linear(site: Site, kind: type[spec.Linear | spec.Fp8Linear] = spec.Linear) -> Layer:
    return built(site.pick, kind, name=site.name, inputs=site.shape[-1], outputs=site.size("outputs"))


def _norm(kind: type[Any], axis: int, site: Site) -> Layer:
    groups = {"groups": site.divisor("groups", site.shape[1])} if kind is spec.GroupNorm else {}
    return built(site.pick, kind, name=site.name, features=site.shape[axis], **groups)  # type: ignore[no-any-return]


def _kernel(site: Site, padding: int = 0, dilation: int = 1) -> Shape:
    longest = ((length + 2 * padding - 1) // dilation + 1 for length in site.shape[2:])
    return tuple(
        site.pick(f"kernel{axis}", *(k for k in (1, 2, 2, 3, 3, 3, 4, 5, 7) if k <= most))
        for axis, most in enumerate(longest)
    )


def _conv(site: Site) -> Layer:
    pick, inputs = site.pick, site.shape[1]
    groups, dilation = site.divisor("groups", inputs), pick("dilation", 1, 1, 1, 2, 3)
    padding: Any = pick("padding", 0, 0, 1, 1, 2, 3, "same")
    outputs = groups * math.ceil(site.size("outputs", 1) / groups)
    kernel = _kernel(site, 3 if padding == "same" else padding, dilation)
    stride, bias = pick("stride", 1, 1, 2, 3), pick("bias", True, False)
    return spec.Conv(site.name, inputs, outputs, kernel, stride, padding, dilation, groups, bias)


def _conv_transpose(site: Site) -> Layer:
    outputs, stride, padding = (
        site.size("outputs", 1),
        site.pick("stride", 1, 2, 3),
        site.pick("padding", 0, 1),
    )
    return spec.ConvTranspose(site.name, site.shape[1], outputs, _kernel(site, 2), stride, padding)


def _pool(kind: type[spec.MaxPool | spec.AvgPool], site: Site) -> Layer:
    kernel, stride = _kernel(site), site.pick("stride", 1, 2, 2, 3, 4)
    padding = site.pick("padding", *range(min(kernel) // 2 + 1))
    return built(site.pick, kind, kernel=kernel, stride=stride, padding=padding)


def _to_size(kind: type[Any], site: Site) -> Layer:
    size = tuple(site.pick.size(f"size{axis}", 2 * n + 1) for axis, n in enumerate(site.shape[2:]))
    return built(site.pick, kind, size=size)  # type: ignore[no-any-return]


def _attention(site: Site) -> Layer:
    width = site.shape[-1]
    heads = site.divisor("heads", width)
    odd = {"rotary_base": None} if width // heads % 2 else {}
    return built(site.pick, spec.Attention, name=site.name, width=width, heads=heads, **odd)


def _recurrent(kind: type[spec.LSTM | spec.GRU], site: Site) -> Model:
    cut = (spec.Slice(0, _LONGEST_LOOP, 1),) if site.shape[1] > _LONGEST_LOOP else ()
    return (*cut, kind(site.name, site.shape[-1], min(site.size("hidden"), 65)))


def _experts(site: Site) -> Layer:
    experts = site.pick("experts", 1, 2, 3, 4, 8)
    sizes = {"width": site.shape[-1], "hidden": site.pick.size("hidden", 17), "experts": experts}
    top_k = site.pick("top_k", *range(1, min(experts, 3) + 1))
    return built(site.pick, spec.Experts, name=site.name, top_k=top_k, **sizes)


def _reshape(site: Site) -> Layer:
    axis = site.axis()
    first = site.divisor("first", math.prod(site.shape[axis:]))
    return spec.Reshape((first, -1) if axis < 4 else (-1,), axis)


def _slice(site: Site) -> Layer:
    length = site.shape[axis := site.axis()]
    start = min(site.pick("start", 0, 1, 3), length - 1)
    return spec.Slice(start, min(start + site.pick.size("length", length), length), axis)


def _places(site: Site, count: int, below: int) -> tuple[int, ...]:
    """With repeats and gaps, and in no order."""
    step = site.pick("step", 0, 1, 2, 5)
    return tuple((place * step + place // 3) % below for place in range(count))


def _gather(site: Site) -> Layer:
    axis = site.axis()
    return spec.Gather(_places(site, min(site.size("count", axis), 65), site.shape[axis]), axis)


def _scatter(site: Site) -> Layer:
    axis = site.axis()
    size = min(site.size("size", axis), 65)
    return built(site.pick, spec.Scatter, indices=_places(site, site.shape[axis], size), size=size, axis=axis)


def _keeping_shape(site: Site) -> Model:
    """Any layer, with what it takes to give the input's shape again."""
    layers = _layer(site, _LAYERS)
    shape = output_shape(layers, site.shape)
    if shape == site.shape:
        return layers
    if shape[:-1] == site.shape[:-1]:
        return (*layers, spec.Linear(f"back{site.name}", shape[-1], site.shape[-1]))
    if len(shape) == len(site.shape) and shape[:2] == site.shape[:2]:
        return (*layers, spec.AdaptiveAvgPool(site.shape[2:]))
    back = spec.Linear(f"back{site.name}", math.prod(shape[1:]), site.shape[-1])
    return (*layers, spec.Flatten(), back, spec.Reshape((*[1] * (len(site.shape) - 2), -1)))


def _joined(join: type[spec.Add | spec.Multiply], site: Site) -> Layer:
    return spec.Branches((_keeping_shape(site.inner("a")), _keeping_shape(site.inner("b"))), join())


def _learned(site: Site) -> Layer:
    shape = tuple(n if site.pick(f"spans{axis}", False, True) else 1 for axis, n in enumerate(site.shape[1:]))
    join: Any = site.pick("join", spec.Add(), spec.Multiply())
    return spec.Branches(((), (spec.Learned(site.name, shape),)), join)


def _concat(site: Site) -> Layer:
    return spec.Branches(((), _keeping_shape(site.inner("a"))), spec.Concat(site.axis()))


def _shared(site: Site) -> Model:
    body = _keeping_shape(site.inner("a"))
    return (*body, spec.Tanh(), spec.Shared(body))


def _attend(site: Site) -> Layer:
    pick = site.pick
    size, keys, sharing = pick.size("size", 65), pick("heads", 1, 2, 3), pick("sharing", 1, 1, 2, 4)
    rotary = (built(pick, spec.Rotary),) if size % 2 == 0 and pick.once_in(3, "rotary") else ()

    def projected(role: str, heads: int) -> Model:
        return spec.Linear(f"{site.name}_{role}", site.shape[-1], heads * size), spec.Reshape(
            (heads, size), 2
        )

    branches = projected("q", keys * sharing) + rotary, projected("k", keys) + rotary, projected("v", keys)
    return spec.Branches(branches, built(pick, spec.Attend))


def _grid_sample(site: Site) -> Layer:
    grid = (spec.Learned(site.name, (site.pick.size("rows", 9), site.pick.size("columns", 17), 2)),)
    reach = spec.Scale(site.pick("reach", 1.0, 4.0, 12.0))
    return spec.Branches(((), (*grid, reach)), built(site.pick, spec.GridSample))


# For each kind: the numbers of axes that it takes, how often it comes up, and what makes it.
_Makers = dict[str, tuple[Container[int], int, Callable[[Site], Layer | Model]]]
_ANY, _IMAGES, _SEQUENCES = range(2, 6), range(3, 6), (3,)
_ACTIVATIONS = (
    spec.ReLU,
    spec.LeakyReLU,
    spec.GELU,
    spec.SiLU,
    spec.Tanh,
    spec.Sigmoid,
    spec.Scale,
    spec.SoftCap,
)
_LAYERS: _Makers = {
    "linear": (_ANY, 4, _linear),
    "fp8linear": (_ANY, 1, partial(_linear, kind=spec.Fp8Linear)),
    **{kind.__name__.lower(): (_ANY, 1, partial(_plain, kind)) for kind in _ACTIVATIONS},
    "dropout": (_ANY, 1, lambda site: built(site.pick, spec.Dropout, name=site.name)),
    "batchnorm": (_ANY, 3, partial(_norm, spec.BatchNorm, 1)),
    "groupnorm": (_ANY, 2, partial(_norm, spec.GroupNorm, 1)),
    "layernorm": (_ANY, 2, partial(_norm, spec.LayerNorm, -1)),
    "rmsnorm": (_ANY, 1, partial(_norm, spec.RMSNorm, -1)),
    "conv": (_IMAGES, 8, _conv),
    "convtranspose": (_IMAGES, 3, _conv_transpose),
    "maxpool": (_IMAGES, 3, partial(_pool, spec.MaxPool)),
    "avgpool": (_IMAGES, 4, partial(_pool, spec.AvgPool)),
    "adaptiveavgpool": (_IMAGES, 2, partial(_to_size, spec.AdaptiveAvgPool)),
    "adaptivemaxpool": (_IMAGES, 2, partial(_to_size, spec.AdaptiveMaxPool)),
    "resize": (_IMAGES, 4, partial(_to_size, spec.Resize)),
    "positions": (_SEQUENCES, 1, lambda site: spec.Positions(site.name, *site.shape[1:])),
    "attention": (_SEQUENCES, 4, _attention),
    "lstm": (_SEQUENCES, 2, partial(_recurrent, spec.LSTM)),
    "gru": (_SEQUENCES, 2, partial(_recurrent, spec.GRU)),
    "experts": ((2, 3), 2, _experts),
    "flatten": (_IMAGES, 1, partial(_plain, spec.Flatten)),
    "reshape": (_ANY, 1, _reshape),
    "transpose": (_IMAGES, 3, lambda site: spec.Transpose(1, site.axis())),
    "slice": (_ANY, 2, _slice),
    "gather": (_ANY, 1, _gather),
    "scatter": (_ANY, 2, _scatter),
    "mean": (_IMAGES, 1, lambda site: spec.Mean(site.axis())),
    "sum": (_IMAGES, 1, lambda site: spec.Sum(site.axis())),
}
_GRAPHS: _Makers = {
    "residual": (_ANY, 2, lambda site: spec.Residual(_keeping_shape(site.inner("a")))),
    "add": (_ANY, 1, partial(_joined, spec.Add)),
    "multiply": (_ANY, 1, partial(_joined, spec.Multiply)),
    "concat": (_ANY, 1, _concat),
    "learned": (_ANY, 1, _learned),
    "shared": (_ANY, 1, _shared),
    "unused": (_ANY, 1, lambda site: spec.Unused(spec.Linear(site.name, 1, 1))),
    "attend": (_SEQUENCES, 5, _attend),
    "gridsample": ((4,), 3, _grid_sample),
}
