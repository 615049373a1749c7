"""The precisions that a case can claim."""

from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

PrecisionName = Literal["float64", "float32", "tf32", "bf16-autocast", "fp16-autocast", "bf16", "fp16"]


class Precision(NamedTuple):
    weights: str  # the dtype of parameters, buffers and float inputs
    output: str  # the dtype of the model's output
    products: str  # the narrowest format that arithmetic may use


PRECISIONS: dict[PrecisionName, Precision] = {
    "float64": Precision("float64", "float64", "float64"),
    "float32": Precision("float32", "float32", "float32"),
    "tf32": Precision("float32", "float32", "tf32"),
    "bf16-autocast": Precision("float32", "bfloat16", "bfloat16"),
    "fp16-autocast": Precision("float32", "float16", "float16"),
    "bf16": Precision("bfloat16", "bfloat16", "bfloat16"),
    "fp16": Precision("float16", "float16", "float16"),
}
"""For each precision, the dtype of the `weights` and the `output`, and the narrowest for `products`."""

UNIT_ROUNDOFF = {
    "float64": 2.0**-52,  # twice the format's, since the oracle rounds as much as the backend
    "float32": 2.0**-24,
    "tf32": 2.0**-11,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
}
SINGLE = UNIT_ROUNDOFF["float32"]


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype of this name. NumPy alone does not know "bfloat16"."""
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
