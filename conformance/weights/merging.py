"""What a LoRA trainer's weights become when the adapters are merged: W + scale × B A, rounded.

Libraries round at different places, and a product's last bit depends on the machine. So each way has bounds.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from conformance.errors import InputError
from conformance.frameworks.saved_layout import LowRank
from conformance.tensors import views
from conformance.tensors.casts import cast, through
from conformance.tensors.digests import Entries
from conformance.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Dtype
from conformance.tensors.name_map import NameMap
from conformance.tensors.tensor import CHUNK, Array, Bounds, LazyTensor, from_array
from conformance.weights.reading.weights import Weights

_FACTOR = re.compile(r"(?<![^.])lora_(embedding_)?[AB](?![^.])")
_LORA = re.compile(r"(?<![a-z])lora(?![a-z]{2})", re.IGNORECASE)  # the word, as in lora_A or loraB
_SECOND_FACTOR = re.compile(r"(?P<layer>(.*\.)?)lora_(embedding_)?B\.(?P<adapter>[^.]+)(\.weight)?")
_OF_AN_ADAPTER = re.compile(r"(?<![^.])(lora_\w+|original_module)\.")
_REPLACEMENT = re.compile(r"(?<![^.])modules_to_save\.([^.]+)\.")
_WRAPPERS = re.compile(r"(?<![^.])(base_model\.model|base_layer|modules_to_save\.[^.]+)\.")
_FLOAT64, _ROUNDOFF = np.dtype(np.float64), 2.0**-23


class _Way(NamedTuple):
    """The dtypes that a merge rounds to."""

    total: Dtype = _FLOAT64
    delta: Dtype = _FLOAT64
    factors: Dtype = _FLOAT64  # and their product
    is_undone: bool = False  # the trainer merged, sent and unmerged, which leaves its base changed


_AS_STORED = _Way()  # each adapter in its own dtype, where they have several
_WAYS = (
    _Way(),
    _AS_STORED,
    *(way for x in (BFLOAT16, FLOAT16) for way in (_Way(x), _Way(x, x), _Way(x, x, x))),
    _Way(is_undone=True),
)


class _Adapter(NamedTuple):
    left: LazyTensor
    right: LazyTensor
    about: LowRank
    lengths: LazyTensor | None = None  # DoRA's, of each output


def needs_merging(source: Weights, target: Weights, name_map: NameMap) -> bool:
    """Unless the target has adapters too, or the map says what becomes of them."""
    ruled = [name for rule in name_map.tensor for name in rule.sources]
    if any(map(_LORA.search, (*target.tensors, *ruled))):
        return False
    return any(_FACTOR.search(name) and not name_map.ignores(name) for name in source.tensors)


def merged(weights: Weights) -> Weights:
    """Under the names of the model without adapters."""
    adapters, bounds, tensors = defaultdict(list), {}, dict(weights.tensors)
    for name in weights.tensors:
        for changed, adapter in _adapters(name, weights):
            adapters[changed].append(adapter)
    for name, each in adapters.items():
        base = _values(name, weights.tensors)
        bounds[name] = tuple(_bounds(base, each, way) for way in _WAYS)
        tensors[name] = replace(cast(bounds[name][0][0], base.dtype), shard=base.shard)
    trained = replace(weights, tensors=tensors, roles=weights.roles | dict.fromkeys(bounds, "trainable"))
    active = {
        name.removesuffix(".weight").rpartition(".")[2] for name, x in weights.adapters.items() if x.is_active
    }

    def is_kept(name: str) -> bool:
        replacement = _REPLACEMENT.search(name)
        return replacement[1] in active if replacement else not _OF_AN_ADAPTER.search(name)

    names = {name: _WRAPPERS.sub("", name) for name in filter(is_kept, tensors)}
    plain = replace(trained, bounds=bounds).renamed(names)
    return replace(plain, layouts=lambda: weights.layouts_once_merged(plain.persistent().tensors))


def _adapters(name: str, weights: Weights) -> Iterator[tuple[str, _Adapter]]:
    """What a tensor adds, and to which, if it is a second factor."""
    if not re.search(r"(?<![^.])(lora_(embedding_)?B\.(?!.*bias$)|trainable_tokens_delta)", name):
        return
    match, about = _SECOND_FACTOR.fullmatch(name), weights.adapters.get(name)
    if not (match and about):
        raise InputError(
            f"cannot merge {name!r} to meet the other side, as its scale or kind is not known; "
            "pass the PEFT model or its snapshot, with plain LoRA or DoRA on linear, embedding or conv layers"
        )
    if not about.scale:
        return
    layer, adapter, tensors = match["layer"], match["adapter"], weights.tensors
    first, second = (_matrix(layer + name[len(layer) :].replace("B", x, 1), tensors) for x in "AB")
    left, right = map(views.transpose, (first, second)) if about.is_transposed else (second, first)
    magnitude = f"{layer}lora_magnitude_vector.{adapter}.weight"
    lengths = _values(magnitude, tensors) if magnitude in tensors else None
    yield f"{layer}base_layer.weight", _Adapter(left, right, about, lengths)
    if (bias := f"{layer}lora_B.{adapter}.bias") in tensors:
        yield f"{layer}base_layer.bias", _Adapter(_matrix(bias, tensors), from_array(np.ones((1, 1))), about)


def _matrix(name: str, tensors: Entries) -> LazyTensor:
    """A convolution's factors have more axes, and a bias has one."""
    factor = _values(name, tensors)
    return views.reshape(factor, (factor.shape[0], math.prod(factor.shape[1:])))


def _values(name: str, tensors: Entries) -> LazyTensor:
    if not isinstance(tensor := tensors.get(name), LazyTensor):
        raise InputError(f"cannot merge the adapters without the values of {name!r}")
    return tensor


def _bounds(base: LazyTensor, adapters: list[_Adapter], way: _Way) -> Bounds:
    low = high = base
    for adapter in adapters:
        if adapter.left.shape[0] * adapter.right.shape[1] != base.size:
            raise InputError(f"an adapter does not fit its layer of shape {list(base.shape)}")
        own = _Way(base.dtype, adapter.left.dtype) if way is _AS_STORED else way
        low, high = (_with(adapter, each, base.dtype, own, lean) for each, lean in ((low, -1), (high, 1)))
    return low, high


def _with(adapter: _Adapter, base: LazyTensor, dtype: Dtype, way: _Way, lean: int) -> LazyTensor:
    """The least or the most that one merge gives."""
    (height, rank), width, about = adapter.left.shape, adapter.right.shape[1], adapter.about
    left, right = (_rounded_factor(each, way) for each in (adapter.left, adapter.right))
    error = math.copysign((rank + 4) * _ROUNDOFF + 2 * about.roundoff, lean * about.scale)

    def terms(rows: range, columns: range, error: float) -> tuple[Array, Array]:
        first, second = left.load()[rows.start : rows.stop], right.load()[:, columns.start : columns.stop]
        product = through(first @ second + error * (np.abs(first) @ np.abs(second)), way.factors)
        weight = views.read_rectangle(base, width, rows, columns).astype(_FLOAT64)
        return through(weight, way.total), through(product * about.scale, way.delta)

    @cache
    def stretch() -> Array:
        """What gives each output its length."""
        assert adapter.lengths
        step = max(CHUNK // width, 1)
        bands = (range(start, min(start + step, height)) for start in range(0, height, step))
        squares = [
            np.square(np.add(*terms(rows, range(width), 0))).sum(int(not about.is_transposed))
            for rows in bands
        ]
        lengths = np.sqrt(sum(squares) if about.is_transposed else np.concatenate(squares))
        factors = adapter.lengths.load().astype(_FLOAT64).reshape(-1) / lengths
        return np.broadcast_to(factors if about.is_transposed else factors[:, None], (height, width))

    def rectangle(rows: range, columns: range) -> Array:
        weight, delta = terms(rows, columns, error)
        if way.is_undone and not adapter.lengths:
            return _before_unmerging(weight.astype(dtype), through(delta, dtype), lean)
        total = weight + delta
        if adapter.lengths:
            factors = stretch()[rows.start : rows.stop, columns.start : columns.stop]
            doubt = (math.sqrt(max(height, width)) + 8) * _ROUNDOFF + 2 * about.roundoff
            total = total * factors + lean * doubt * np.abs(total * factors)
        return through(through(total, _FLOAT64 if dtype == _FLOAT64 else FLOAT32), way.total)

    return views.from_rectangles(base.shape, _FLOAT64, width, rectangle)


def _rounded_factor(factor: LazyTensor, way: _Way) -> LazyTensor:
    return views.deferred(
        factor.shape, _FLOAT64, lambda: through(factor.load().astype(_FLOAT64), way.factors)
    )


def _before_unmerging(weight: Array, delta: Array, lean: int) -> Array:
    """The least or the most number of the weight's dtype from which taking `delta` leaves the weight."""
    limit = (
        weight.astype(_FLOAT64) + delta + lean * np.spacing(np.abs(weight)).astype(_FLOAT64) * (0.5 + 2**-15)
    )
    nearest = limit.astype(weight.dtype)
    inward = np.nextafter(nearest, np.full_like(nearest, -lean * np.inf))
    return np.where(lean * (nearest.astype(_FLOAT64) - limit) > 0, inward, nearest).astype(_FLOAT64)
