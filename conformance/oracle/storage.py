"""What an optimizer's way of storing its slots adds to the rounding of an update."""

import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from conformance.oracle.tensor import Tensor
from conformance.spec import PRECISIONS, Array, Case, Storage
from conformance.spec.precision import UNIT_ROUNDOFF


def error_of_storing(case: Case, storage: Storage, x: Array) -> Array:
    size = np.abs(x.astype(np.float64))
    largest = size.max(where=np.isfinite(size), initial=0)
    if storage.bits:  # that of evenly spaced codes from minus the largest element to it
        return np.full(x.shape, largest * 2.0 ** (1 - storage.bits) / math.sqrt(12))
    if storage.is_quantised:
        info = ml_dtypes.finfo(storage.dtype)  # type: ignore[no-untyped-call]
        return np.asarray(
            size * float(info.eps) / 4 + largest * float(info.smallest_subnormal) / float(info.max)
        )
    return np.asarray(size * _working_error(case, [storage]))


def as_read(case: Case, storage: Storage | None, slot: Tensor) -> Tensor:
    return _off_by(slot, slot.value * _working_error(case, [storage])) if storage else slot


def as_written(case: Case, storage: Storage | None, slot: Tensor) -> Tensor:
    return _off_by(slot, error_of_storing(case, storage, slot.numpy())) if storage else slot


def as_moved(case: Case, storages: Iterable[Storage], old: Tensor, new: Tensor) -> Tensor:
    """The weight's step may be worked out from the new slots after they were rounded."""
    step = np.abs(new.numpy() - old.numpy())
    typical = math.sqrt(np.mean(np.square(step), where=np.isfinite(step)))
    return _off_by(new, (step + typical) * _working_error(case, storages) / 2)


def _working_error(case: Case, storages: Iterable[Storage]) -> float:
    """Two roundings in the narrowest format that a slot is computed in. Codes are widened before any use."""
    formats = [each.dtype for each in storages if each.dtype and not each.is_quantised]
    return 2 * max(UNIT_ROUNDOFF[name] for name in (PRECISIONS[case.precision].weights, *formats))


def _off_by(x: Tensor, sigma: Array) -> Tensor:
    return x.derive(x.arithmetic.off_by(x.value, sigma))
