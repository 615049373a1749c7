"""The precision of a case, which JAX keeps for a whole process."""

from conformance.adapter import Unsupported
from conformance.spec import Case

from .device import Device, configure


def set_precision(case: Case, device: Device) -> None:
    tf32 = case.precision == "tf32"
    if tf32 and float(getattr(device, "compute_capability", 0)) < 8:
        raise Unsupported("TF32 needs an NVIDIA GPU, Ampere or later")
    configure(
        jax_enable_x64=case.precision == "float64",
        jax_default_matmul_precision="tensorfloat32" if tf32 else "highest",
    )
