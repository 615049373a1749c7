"""What tells one batch from another, and holds none of its values."""

import math
from contextlib import suppress

import numpy as np
from msgspec import Struct

from conformance.errors import InputError
from conformance.frameworks.trees import leaves
from conformance.tensors.arrays import is_array, real_tensor
from conformance.tensors.names import ABSOLUTE_PATH
from conformance.tensors.profiles import profile, size_of, values_of
from conformance.tensors.tensor import Array

_CODES = 1 << 12
_RESOLUTION = 1 << 18  # codes in a doubling of the sum, so one is some forty float32 roundings


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    size: int
    code: int  # twelve bits from the middle of a sum over the values, without its size or leading digits
    pads: bool = False  # it looks like labels with an ignored one, or like a mask

    def matches(self, other: "Fingerprint") -> bool:
        return self.size == other.size and (self.code - other.code + 1) % _CODES <= 2


def fingerprints(batch: object) -> dict[str, Fingerprint]:
    found = {}
    for index, leaf in enumerate(leaves({"batch": batch})):
        name = ABSOLUTE_PATH.sub(f"<path {index}>", leaf.name)
        with suppress(InputError):  # a ragged tensor, say, is no reason to stop the training
            if is_array(leaf.value):
                found[name] = fingerprint(profile(real_tensor(leaf.name, leaf.value).load()))
    return found


@np.errstate(over="ignore")
def fingerprint(profile: Array) -> Fingerprint:
    ranks = values_of(profile)[1:]
    total = float(np.abs(ranks) @ np.sqrt(np.arange(ranks.size) + math.pi))
    code = round(math.log2(total) * _RESOLUTION) % _CODES if 0 < total < math.inf else 0
    pads = (ranks == ranks.round()).all() and (ranks[0] < 0 or set(ranks) == {0, 1})
    return Fingerprint(int(size_of(profile)), code, bool(pads))
