"""How an optimizer keeps a slot that loses something when it is stored."""

from dataclasses import dataclass

from conformance.errors import InputError, unknown

DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Storage:
    """With no argument, the slot is converted on its way in and out, and so rounded in the weights' dtype.

    Attributes:
        dtype: The format that each element is rounded to. One of 8 bits is taken to come with a scale.
        bits: For a slot that is kept as integer codes with a scale, how many bits a code has.
    """

    dtype: str | None = None
    bits: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None and self.dtype not in DTYPES:
            raise unknown("dtype", str(self.dtype), DTYPES)
        if self.bits is not None and (self.dtype or self.bits not in range(4, 17)):
            raise InputError(f"bits={self.bits!r}: a quantised slot has from 4 to 16 bits, and no dtype")

    @property
    def is_quantised(self) -> bool:
        return bool(self.bits) or "float8" in (self.dtype or "")
