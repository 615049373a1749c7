"""What MLX, Keras and MegEngine take beside `CHAINS`. Each translates it, or says why it cannot."""

from conformance import spec
from conformance.adapter import Unsupported

GRAPHS = (
    "branches", "add", "multiply", "concat", "concat.axis", "shared", "learned", "scale", "softcap",
    "reshape", "reshape.axis", "transpose", "slice", "slice.axis", "mean", "sum",
    "dropout", "dropout.whole_examples", "rotary", "rotary.base",
    "attend", "attend.causal", "attend.window", "attend.soft_cap", "attend.packed", "attend.padded",
    "experts", "experts.top_k", "experts.normalized", "experts.balance", "crossentropy.z_loss",
)  # fmt: skip


def slice_index(layer: spec.Slice, ndim: int) -> tuple[slice, ...]:
    return (*[slice(None)] * (layer.axis % ndim), slice(layer.start, layer.stop))


def refuse_resumed_dropout(case: spec.Case, reason: str) -> None:
    if case.resume and "dropout" in spec.features(case):
        raise Unsupported(reason)
