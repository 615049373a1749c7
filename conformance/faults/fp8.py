"""Faults of products in fp8: their formats, scales and rounding."""

import numpy as np

from conformance.faults.fault import Fault
from conformance.oracle import fp8
from conformance.oracle.fp8 import E4M3, E5M2, Format
from conformance.oracle.ops import concat, gather
from conformance.oracle.tensor import Tensor


def _power_of_two(form: Format, magnitude: Tensor) -> Tensor:
    scale = fp8.scale_for.original(form, magnitude)
    return scale.derive(2.0 ** scale.xp.floor(scale.xp.log2(scale.value)))


def _truncated(form: Format, x: Tensor) -> Tensor:
    gap = fp8.spacing(form, x)
    return x.derive(x.xp.trunc(x.value / gap) * gap)


def _history_and_present(history: Tensor, magnitude: Tensor) -> tuple[Tensor, Tensor]:
    return concat([history, magnitude], 0), fp8.delayed.original(history, magnitude)[1]


def _latest_only(history: Tensor, magnitude: Tensor) -> tuple[Tensor, Tensor]:
    return gather(history, np.array([0])), fp8.delayed.original(history, magnitude)[1]


FAULTS = {
    "fp8-not-quantised": Fault(
        "an fp8 layer multiplies in full precision", {fp8.through: lambda _, x, __: x}
    ),
    "fp8-gradient-in-e4m3": Fault("the output's gradient is in e4m3", {fp8.format_of: lambda _: E4M3}),
    "fp8-forward-in-e5m2": Fault("the input and the weight are in e5m2", {fp8.format_of: lambda _: E5M2}),
    "fp8-largest-is-240": Fault(
        "e4m3 is scaled to 240, the largest number of its fnuz variant, not to 448",
        {fp8.format_of: lambda role: E5M2 if role == "gradient" else E4M3._replace(largest=240.0)},
    ),
    "fp8-unscaled": Fault(
        "tensors are cast to fp8 with a scale of 1", {fp8.scale_for: lambda _, x: x.lift(1.0)}
    ),
    "fp8-scale-power-of-two": Fault(
        "an fp8 scale is rounded down to a power of 2", {fp8.scale_for: _power_of_two}
    ),
    "fp8-truncated": Fault("the cast to fp8 rounds towards zero", {fp8.nearest_code: _truncated}),
    "fp8-not-clamped": Fault(
        "what exceeds a delayed scale's range is not clamped",
        {fp8.clamped: lambda _, x: x},
        when="fp8linear.history",
    ),
    "fp8-scale-not-delayed": Fault(
        "a delayed scale already counts the tensor that it scales", {fp8.delayed: _history_and_present}
    ),
    "fp8-scale-from-latest": Fault(
        "a delayed scale comes from the latest magnitude, not the largest", {fp8.delayed: _latest_only}
    ),
    "fp8-history-stale": Fault(
        "the history of magnitudes is never written", {fp8.delayed: lambda history, _: (history, history)}
    ),
}
