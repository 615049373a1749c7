"""The format in which XLA may multiply float32 numbers: by a product's `precision`, and by the platform."""

import os

import jax

from conformance.frameworks.jax.graph import Node
from conformance.spec.precision import SINGLE, UNIT_ROUNDOFF

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")

_TF32, _BF16 = UNIT_ROUNDOFF["tf32"], UNIT_ROUNDOFF["bfloat16"]
# By platform, and by the name of a `Precision`. On a TPU, HIGH is three passes in bf16.
_UNITS = {("gpu", "DEFAULT"): _TF32, ("gpu", "HIGH"): _TF32, ("tpu", "DEFAULT"): _BF16}
_UNITS |= {("tpu", "HIGH"): _BF16**2}
# The presets of `DotAlgorithmPreset` that are narrower than float32, on any platform.
_PRESETS = {"TF32_TF32_F32": _TF32, "TF32_TF32_F32_X3": _TF32**2, "BF16_BF16_F32_X3": _BF16**2}
_PRESETS |= dict.fromkeys(("F16_F16_F16", "F16_F16_F32"), UNIT_ROUNDOFF["float16"])
_PRESETS |= dict.fromkeys(("BF16_BF16_BF16", "BF16_BF16_F32"), _BF16)


def arithmetic_unit(node: Node) -> float:
    """`jax_default_matmul_precision` needs no reading, as JAX writes it into each product that it traces."""
    if node.op not in PRODUCTS or node.unit != SINGLE:
        return node.unit
    precision = node.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithm):
        operands = precision.lhs_precision_type, precision.rhs_precision_type
        unit = max(float(jax.numpy.finfo(each).eps) / 2 for each in operands)
        return max(unit**2 if precision.num_primitive_operations > 1 else unit, SINGLE)
    sides = precision if isinstance(precision, tuple) else (precision,)
    names = (getattr(each, "name", "DEFAULT") for each in sides)
    return max(_PRESETS.get(name) or _UNITS.get((platform(), name), SINGLE) for name in names)


def platform() -> str:
    """Of the default device. A GPU that has no TF32 computes as a CPU does."""
    chosen = jax.default_device.value
    device = jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    lacks_tf32 = (capability.isdigit() and int(capability) < 8) or os.getenv("NVIDIA_TF32_OVERRIDE") == "0"
    return "cpu" if device.platform == "gpu" and lacks_tf32 else str(device.platform)
