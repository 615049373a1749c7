"""Which of transformers' decoders a case's model is.

The sizes are read off the first layers that have them. The model must then equal, in all but its names, the
decoder of those sizes. So a layer or an argument that no config is told of cannot go unnoticed.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from msgspec.structs import replace

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Branches, Case, Dropout, Layer, Linear, Model, Shape, branches_of

from .families import Sizes, family, layers

_EXPERTS = {
    "router.weight": "gate.weight",
    "gate_up.weight": "experts.gate_up_proj",
    "down.weight": "experts.down_proj",
}


class LoRA(NamedTuple):
    base: Linear
    dropout: Dropout | None
    down: Linear
    up: Linear
    scale: float

    def config(self) -> dict[str, float]:
        rank, rate = self.down.outputs, self.dropout.rate if self.dropout else 0.0
        return {"r": rank, "lora_alpha": self.scale * rank, "lora_dropout": rate}


class Decoder(NamedTuple):
    sizes: Sizes
    paths: dict[str, str]  # in the library's model, of each of the case's parameters
    adapted: dict[str, LoRA]  # by the path of the module


def recognised(case: Case) -> Decoder:
    """Raises `Unsupported`, with the first difference, if it is none."""
    decoder = Decoder(_sizes(case), {}, {})
    name = family(decoder.sizes)[0]
    for layer, path in _matched(case.model, layers(decoder.sizes), case.data.shape, name):
        decoder.paths.update(_paths(layer, path))
        if lora := _as_lora(layer):
            decoder.adapted[path] = lora
    if len({tuple(lora.config().values()) for lora in decoder.adapted.values()}) > 1:
        raise Unsupported("the adapter gives PEFT one rank, scale and dropout rate for all layers")
    if case.loss != spec.CrossEntropy(ignore_index=getattr(case.loss, "ignore_index", None)):
        raise Unsupported(f"the loss of transformers' {name} is a plain cross-entropy, not {case.loss!r}")
    if case.precision == "float64":
        raise Unsupported("transformers computes its norms, its rotary angles and its loss in float32")
    return decoder


def _sizes(case: Case) -> Sizes:
    called = list(spec.calls(case.model, case.data.shape))

    def every(kind: type) -> list[tuple[Any, Shape]]:
        """A `Branches` goes by its join."""
        return [(layer, shape) for layer, shape in called if isinstance(getattr(layer, "join", layer), kind)]

    def first(kind: type) -> tuple[Any, Shape]:
        if not every(kind):
            raise Unsupported(f"transformers' decoders have a layer that this model lacks: {kind.__name__}")
        return every(kind)[0]

    table, (attention, shape) = first(spec.Embedding)[0], first(spec.Attend)
    queries, keys, _ = (spec.output_shape(branch, shape) for branch in attention.branches)
    experts = first(spec.Experts)[0] if every(spec.Experts) else None
    return Sizes(
        vocabulary=table.rows,
        width=table.width,
        blocks=len(every(spec.Attend)),
        heads=queries[2],
        key_heads=keys[2],
        head_size=keys[3],
        hidden=experts.hidden if experts else first(spec.SiLU)[1][-1],
        eps=first(spec.RMSNorm)[0].eps,
        rotary_base=first(spec.Rotary)[0].base,
        window=attention.join.window,
        packed=attention.join.packed,
        qk_norm=any(isinstance(layer, spec.RMSNorm) for layer in attention.branches[0]),
        tied_to=table.name if getattr(case.model[-1], "tied_to", None) else None,
        experts=experts,
    )


def _matched(model: Model, twins: Model, shape: Shape, name: str) -> Iterator[tuple[Layer, str]]:
    """Each layer with parameters, and the path of its twin."""
    for layer, twin in zip_longest(model, twins):
        plain = lora.base if (lora := _as_lora(layer)) else layer
        if (found := _outline(plain, shape)) != (due := _outline(twin, shape)):
            raise Unsupported(f"transformers' {name} has {due} where the case has {found}")
        for branch, other in zip(branches_of(plain), branches_of(twin), strict=True):
            yield from _matched(branch, other, shape, name)
        if hasattr(twin, "name"):
            yield layer, twin.name
        shape = layer.output_shape(shape)


def _outline(layer: Any, shape: Shape) -> Any:
    """All of a layer but its name and the layers inside it."""
    match layer:
        case None:
            return "nothing"
        case Branches(branches, join):
            return f"{len(branches)} branches into {join!r}"
        case spec.Residual():
            return "a Residual"
        case spec.Reshape():  # there are several ways to write one
            return f"a Reshape to {layer.output_shape(shape)}"
    return replace(layer, name="…") if hasattr(layer, "name") else layer


def _as_lora(layer: Layer | None) -> LoRA | None:
    match layer:
        case Branches(
            ((Linear() as base,), (*before, Linear() as a, Linear() as b, spec.Scale(scale))), join
        ):
            dropout = before[0] if before and isinstance(before[0], Dropout) else None
            plain = (
                *([Dropout(dropout.name, dropout.rate)] if dropout else []),
                Linear(a.name, base.inputs, a.outputs, bias=False),
                Linear(b.name, a.outputs, base.outputs, bias=False),
            )
            if (*before, a, b) == plain and join == spec.Add():
                return LoRA(base, dropout, a, b, scale)
    return None


def _paths(layer: Any, path: str) -> dict[str, str]:
    if lora := _as_lora(layer):
        parts = {"base_layer": lora.base, "lora_A.default": lora.down, "lora_B.default": lora.up}
        return {k: v for inner, part in parts.items() for k, v in _paths(part, f"{path}.{inner}").items()}
    roles = {name: name.removeprefix(f"{layer.name}.") for name in layer.param_shapes()}
    return {name: f"{path}.{_EXPERTS.get(role, role)}" for name, role in roles.items()}
