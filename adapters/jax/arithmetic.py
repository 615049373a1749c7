"""The precision of a case and of its products, which JAX keeps for a whole process."""

from typing import Literal

import jax

from conformance.adapter import Unsupported
from conformance.spec import Case

from ..products import has_products, require_float32_products
from .device import Device, configure

_FOR_MODE = {"tf32": "tensorfloat32", "ieee": "highest"}
_AS_FOUND: str | None = getattr(jax.config, "jax_default_matmul_precision")  # noqa: B009

Narrowed = Literal["tf32", "bfloat16"] | None


def set_precision(case: Case, mode: str, device: Device) -> Narrowed:
    """Returns the format that float32 products may then use, if that is a narrower one."""
    if "tf32" in (case.precision, mode) and not _has_tf32(device):
        raise Unsupported("TF32 needs an NVIDIA GPU, Ampere or later")
    if mode in _FOR_MODE:
        require_float32_products(case)
    setting = _FOR_MODE.get(case.precision) or _FOR_MODE.get(mode, _AS_FOUND)
    configure(jax_enable_x64=case.precision == "float64", jax_default_matmul_precision=setting)
    if setting in ("highest", "float32") or case.precision == "float64" or not has_products(case):
        return None
    return "tf32" if _has_tf32(device) else "bfloat16" if device.platform == "tpu" else None


def _has_tf32(device: Device) -> bool:
    """AMD's GPUs give a name such as gfx942 instead of a version."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8
