"""Reads NumPy's .npz, a chunk at a time, where np.load would read each array whole."""

import io
import warnings
from math import prod

import numpy as np

from conformance.errors import InputError
from conformance.tensors import dtypes
from conformance.tensors.casts import cast
from conformance.tensors.formats.archives import Archive
from conformance.tensors.formats.unread import unread
from conformance.tensors.tensor import MAX_DIMENSIONS, Shape
from conformance.tensors.views import transpose

_HEADER_BYTES = 10_016  # NumPy refuses longer ones


def read_npz(archive: Archive) -> dict[str, object]:
    return {name.removesuffix(".npy"): _read_member(archive, name) for name in archive.members}


def _read_member(archive: Archive, name: str) -> object:
    stream = io.BytesIO(archive.head(name, _HEADER_BYTES))
    shape, fortran_order, dtype = _read_header(name, stream)
    if dtype.kind in "SU":
        return None
    if dtype == np.dtype("V2"):  # how NumPy saves bf16, which it has no code for
        dtype = dtypes.BFLOAT16
    if dtype.hasobject:
        return unread("pickled objects")()
    if not dtypes.is_supported(dtype):
        raise InputError(f"{name!r} has the unsupported dtype {dtype}; .npz cannot name fp8, safetensors can")
    stored = archive.tensor(name, stream.tell(), shape[::-1] if fortran_order else shape, dtype)
    native = stored if dtype.isnative else cast(stored, dtype.newbyteorder("="))
    return transpose(native) if fortran_order else native


def _read_header(name: str, stream: io.BytesIO) -> tuple[Shape, bool, dtypes.Dtype]:
    npy = np.lib.format
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            major, _ = npy.read_magic(stream)
            header = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
    except Exception as error:  # the header is a Python literal, and fails in all the ways a parser can
        raise InputError(f"{name!r} has a damaged header: {error}") from None
    shape = header[0]
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0 or prod(filter(None, shape)) >= 2**59:
        raise InputError(f"{name!r} has the impossible shape {list(shape)}")
    return header
