"""Unpickles through an allow-list.

A pickle calls the functions that it names. Here each name stands for a small function of ours that only
builds data, or else for a class that only keeps its arguments. Not even NumPy's own constructors are
reached: handed an object dtype, they read raw bytes as pointers.
"""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import IO, Any

import numpy as np

from conformance.errors import InputError
from conformance.tensors import dtypes
from conformance.tensors.formats.pickle_limits import check_limits
from conformance.tensors.formats.unread import unread, with_arrays_brought_out
from conformance.tensors.tensor import Array, Shape

MAX_CLASSES = 10_000


def unpickle(
    stream: IO[bytes], also_allowed: Mapping[str, object], load_storage: Callable[[Any], object] | None = None
) -> Any:
    allowed = {**_ALLOWED, **also_allowed}
    unknown: dict[str, type] = {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            qualified = f"{module}.{name}"
            found = allowed.get(qualified.replace("numpy._core.", "numpy.core."))
            if module == "ml_dtypes":
                found = dtypes.named(name)
            if found is None:
                if len(unknown) > MAX_CLASSES:
                    raise InputError(f"the pickle names more than {MAX_CLASSES:,} classes")
                return unknown.get(qualified) or unknown.setdefault(qualified, unread(qualified))
            # A pickle can set the state of what it is given, so it gets nothing that we go on using.
            if isinstance(found, np.dtype):
                return PickledDtype(found)
            return partial(found) if isinstance(found, FunctionType) else found

        def persistent_load(self, reference: Any) -> Any:
            return load_storage(reference) if load_storage else super().persistent_load(reference)

    try:
        check_limits(stream)
        tree = Unpickler(stream, encoding="latin1").load()
        return with_arrays_brought_out(tree) if unknown else tree
    except InputError:
        raise
    except MemoryError:  # a length that lies looks the same
        raise InputError("a damaged pickle, or one too large for memory; safetensors files stream") from None
    except Exception as error:  # the pickle module documents no limit to what damaged input may raise
        raise InputError(f"truncated or damaged pickle: {str(error)[:200] or type(error).__name__}") from None


_UNREAD = np.empty(0, "S3")  # in place of an array of objects, dates or records; text is never a weight


class PickledDtype:
    def __init__(self, code: object, *_: object) -> None:
        if isinstance(code, PickledDtype):  # ml_dtypes names a class where NumPy gives a code
            code = code.dtype
        elif isinstance(code, str) and re.fullmatch(r"[biufcSU]\d+", code):
            code = np.dtype(code)
        self.dtype: dtypes.Dtype = code if isinstance(code, np.dtype) else _UNREAD.dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] == ">":
            self.dtype = self.dtype.newbyteorder(">")


class _PickledArray(np.ndarray[Any, Any]):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran_order, data = state
        if dtype.dtype.kind == "S":
            shape, data = _UNREAD.shape, b""
        super().__setstate__((1, shape, dtype.dtype, fortran_order, _as_bytes(data)))


class _MegEngineTensor:
    array: Any = None

    def __new__(cls, array: object = None, *_: object) -> "_MegEngineTensor":
        tensor = super().__new__(cls)
        tensor.array = array
        return tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.array = state.get("data", self.array)  # where early versions put it

    def __array__(self, *_: object, **__: object) -> Array:
        return np.asarray(self.array)


def _empty_array(*_: object) -> Array:
    return np.empty(0, np.uint8).view(_PickledArray).copy()


def _array_from_buffer(data: bytes, dtype: PickledDtype, shape: Shape, order: Any, axes: Any = None) -> Array:
    if dtype.dtype.kind == "S":
        return _UNREAD.copy()
    flat = np.frombuffer(data, dtype.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: PickledDtype, data: bytes | str) -> object:
    return None if dtype.dtype.kind == "S" else np.frombuffer(_as_bytes(data), dtype.dtype).reshape(())[()]


def _jax_array(_function: object, _arguments: object, state: tuple[Any, ...], *_: object) -> Array:
    array = _empty_array()
    array.__setstate__(state)
    return array


def _as_bytes(data: bytes | str = b"", _encoding: str = "latin1") -> bytes:
    """Old protocols store bytes as text."""
    return data.encode("latin1") if isinstance(data, str) else data


def _mapping(items: Any = ()) -> dict[Any, Any]:
    return OrderedDict(items)


def _default_mapping(_factory: object = None) -> dict[Any, Any]:
    return {}


_BUILTINS = {"bytes": _as_bytes, "dict": _mapping, "list": list, "set": set, "frozenset": frozenset}
_ALLOWED: dict[str, object] = {
    **{f"builtins.{name}": value for name, value in _BUILTINS.items()},
    **{f"__builtin__.{name}": value for name, value in _BUILTINS.items()},  # up to protocol 2
    "_codecs.encode": _as_bytes,
    "collections.Counter": _mapping,
    "collections.OrderedDict": _mapping,
    "collections.defaultdict": _default_mapping,
    "flax.core.frozen_dict.FrozenDict": _mapping,
    "jax._src.array._reconstruct_array": _jax_array,
    "megengine.tensor.Parameter": _MegEngineTensor,
    "megengine.tensor.Tensor": _MegEngineTensor,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _array_from_buffer,
    "numpy.dtype": PickledDtype,
    "numpy.ndarray": _empty_array,  # named as an argument of _reconstruct
}
