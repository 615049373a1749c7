"""Asks transformers how it would rename, fuse and leave out a model's tensors when it saves them."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from conformance.errors import InputError
from conformance.frameworks.saved_layout import Conversion, SavedLayout
from conformance.frameworks.torch.memory import from_numpy
from conformance.frameworks.torch.saving import StateDict, traced
from conformance.tensors.arrays import to_tensor
from conformance.tensors.digests import Entries
from conformance.tensors.tensor import Array, LazyTensor, Tensors
from conformance.tensors.views import deferred

try:
    from transformers.core_model_loading import revert_weight_conversion
except ImportError:  # before version 5, which saves tensors as they are
    revert_weight_conversion = None

_LAYER = re.compile(r".*\.\d+\.")


def layout(model: PreTrainedModel, stand_ins: StateDict, prefix: str) -> SavedLayout:
    unsaved = frozenset(prefix + name for name in model._keys_to_ignore_on_save or ())
    if revert_weight_conversion is None:
        return SavedLayout({}, unsaved)
    save = partial(revert_weight_conversion, model)
    renames, _ = traced(stand_ins, save(dict(stand_ins)))
    # A layer at a time, so that no second copy of the model is ever held.
    layers: dict[str, StateDict] = defaultdict(dict)
    for name in sorted(stand_ins.keys() - renames.values()):
        layers[(_LAYER.match(name) or [""])[0]][name] = stand_ins[name]
    run = lru_cache(maxsize=1)(partial(_run, save))
    conversions = tuple(
        _conversion(run, save(dict(layer)), tuple(layer), prefix) for layer in layers.values()
    )
    return SavedLayout(
        {prefix + saved: prefix + live for saved, live in renames.items()}, unsaved, conversions
    )


def _conversion(
    run: Callable[..., Tensors], saved: StateDict, inputs: tuple[str, ...], prefix: str
) -> Conversion:
    def outputs(tensors: Entries) -> Entries:
        given = tuple((name, tensors[prefix + name]) for name in inputs)

        def load(name: str) -> Array:
            return run(given)[name].load()

        dtype = given[0][1].dtype
        return {
            prefix + name: deferred(tuple(x.shape), dtype, partial(load, name)) for name, x in saved.items()
        }

    return Conversion(
        tuple(prefix + name for name in inputs), outputs, tuple(prefix + name for name in saved)
    )


def _run(save: Callable[[StateDict], StateDict], given: tuple[tuple[str, Any], ...]) -> Tensors:
    copies = {}
    for name, tensor in given:
        if not isinstance(tensor, LazyTensor):
            raise InputError(f"{name!r} is saved in another layout, which a digest cannot be put into")
        copies[name] = from_numpy(tensor.load(), getattr(torch, tensor.dtype.name), tensor.shape)
    return {name: to_tensor(name, value) for name, value in save(copies).items()}
