"""A linear layer in 8-bit floats. It rounds to the very codes, so the bound stays that of float32."""

from typing import NamedTuple

import numpy as np

from conformance.oracle.arithmetic import Value
from conformance.oracle.dense import project
from conformance.oracle.formula import formula
from conformance.oracle.ops import add_bias, gather, largest, maximum, minimum, rounded, where
from conformance.oracle.scope import Scope
from conformance.oracle.tensor import Tensor
from conformance.spec import Fp8Linear
from conformance.spec.precision import SINGLE


class Format(NamedTuple):
    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float


E4M3, E5M2 = Format(3, -6, 448.0), Format(2, -14, 57344.0)

# A value near the middle of two codes may tip to either, which is far more than a rounding. So the ensemble
# gets more noise here than a backend has: where that may tip a value, several members do. They widen only
# what follows from it. In roundoffs, for the scaling, and for a value that earlier layers computed:
_TIP_OF_SCALING, _TIP_OF_COMPUTING = 4, 8


def linear(layer: Fp8Linear, x: Tensor, scope: Scope) -> Tensor:
    def quantised(role: str, value: Value) -> Value:
        if role != "weight":
            value = value + _TIP_OF_COMPUTING * (in_float32(value) - value)
        return in_float32(_quantised(layer, role, Tensor(value, x.arithmetic), scope).value)

    def in_float32(value: Value, terms: int = 0) -> Value:
        return x.arithmetic.rounded(value, terms, "float32")

    weight, rows = scope.param(layer.name), x.size // layer.inputs
    y = project(
        x.derive(quantised("input", x.value), (x, lambda g: in_float32(g, layer.outputs))),
        weight.derive(quantised("weight", weight.value), (weight, lambda g: in_float32(g, rows))),
    )
    y = y.derive(in_float32(y.value, layer.inputs), (y, lambda g: quantised("gradient", g)))
    return rounded(add_bias(y, scope.param(layer.name, "bias"))) if layer.bias else y


def _quantised(layer: Fp8Linear, role: str, x: Tensor, scope: Scope) -> Tensor:
    magnitudes = largest(abs(x).reshape(-1), 0)
    if layer.history:
        name = f"{layer.name}.{role}_amax"
        kept = rounded(rounded(magnitudes), narrowed_to="float32")
        magnitudes, scope.buffers[name] = delayed(scope.buffers[name], kept)
    return through(format_of(role), x, largest(magnitudes, 0))


@formula
def delayed(history: Tensor, magnitude: Tensor) -> tuple[Tensor, Tensor]:
    """The magnitudes that set this pass's scale, and the history that it leaves."""
    rolled = gather(history, np.roll(np.arange(history.shape[0]), -1))
    return history, where(history.lift(np.arange(history.shape[0]) == 0), magnitude, rolled)


@formula
def format_of(role: str) -> Format:
    return E5M2 if role == "gradient" else E4M3


@formula
def through(form: Format, x: Tensor, magnitude: Tensor) -> Tensor:
    """To the format and back."""
    scale = scale_for(form, magnitude)
    scaled = (x * scale).value
    if x.arithmetic.has_16_bits:  # Flax scales in them
        scaled = scaled + _TIP_OF_SCALING * (x.arithmetic.accumulated(scaled, 0) - scaled)
    tipped = x.derive(x.arithmetic.off_by(scaled, _TIP_OF_SCALING * SINGLE * scaled))
    return nearest_code(form, clamped(form, tipped)) / scale


@formula
def scale_for(form: Format, magnitude: Tensor) -> Tensor:
    return form.largest / where(magnitude > 0, magnitude, form.largest)


@formula
def clamped(form: Format, x: Tensor) -> Tensor:
    return minimum(maximum(x, -form.largest), form.largest)


@formula
def nearest_code(form: Format, x: Tensor) -> Tensor:
    """Ties go to the even one."""
    gap = spacing(form, x)
    return x.derive(x.xp.round(x.value / gap) * gap)


def spacing(form: Format, x: Tensor) -> Value:
    exponent = x.xp.floor(x.xp.log2(maximum(abs(x), 2.0**form.least_exponent).value))
    return 2.0 ** (exponent - form.mantissa_bits)
