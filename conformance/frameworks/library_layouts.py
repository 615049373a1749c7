"""Asks transformers and PEFT how they would save a live model. They are shown stand-ins, not its tensors."""

import importlib
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from conformance.errors import InputError
from conformance.tensors.arrays import to_tensor, to_torch
from conformance.tensors.digests import Entries
from conformance.tensors.loaded import is_instance
from conformance.tensors.names import unwrapped
from conformance.tensors.tensor import Array, LazyTensor, Tensors
from conformance.tensors.views import deferred

_StateDict = dict[str, Any]
_LAYER = re.compile(r".*\.\d+\.")


class Conversion(NamedTuple):
    """Tensors that a library rearranges when it saves them."""

    inputs: tuple[str, ...]
    outputs: Callable[[Entries], Entries]
    saved: tuple[str, ...]


class SavedLayout(NamedTuple):
    """How a library saves a live model."""

    renames: dict[str, str]  # from the saved name to the live one
    unsaved: frozenset[str] = frozenset()
    conversions: tuple[Conversion, ...] = ()
    adapter: str = ""  # if it is the layout of one of PEFT's adapters alone


def layouts_of(module: Any, tensors: Entries, prefix: str) -> list[SavedLayout]:
    """The ways in which the module may have been saved, the likeliest first. `prefix` is on all its names."""
    # Within DDP or torch.compile, the model is the innermost module that has no name of its own.
    *_, model = (inner for name, inner in module.named_modules() if not name or not unwrapped(f"{name}."))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if "peft" in sys.modules and getattr(model, "peft_config", None):
                return list(_adapter_layouts(model, _stand_ins(tensors, prefix), prefix))
            if is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
                return [_pretrained_layout(model, _stand_ins(tensors, prefix), prefix)]
    except Exception:  # another version, or a model that cannot be saved: unmatched names then fail the check
        return []
    return []


def _pretrained_layout(model: Any, stand_ins: _StateDict, prefix: str) -> SavedLayout:
    unsaved = frozenset(prefix + name for name in model._keys_to_ignore_on_save or ())
    revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    if revert is None:  # before version 5
        return SavedLayout({}, unsaved)
    save = partial(revert, model)
    renames, _ = _traced(stand_ins, save(dict(stand_ins)))
    # A layer at a time, so that no second copy of the model is ever held.
    layers: dict[str, _StateDict] = defaultdict(dict)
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
    run: Callable[..., Tensors], saved: _StateDict, inputs: tuple[str, ...], prefix: str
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


def _run(save: Callable[[_StateDict], _StateDict], given: tuple[tuple[str, Any], ...]) -> Tensors:
    torch = sys.modules["torch"]
    copies = {}
    for name, tensor in given:
        if not isinstance(tensor, LazyTensor):
            raise InputError(f"{name!r} is saved in another layout, which a digest cannot be put into")
        copies[name] = to_torch(tensor.load(), getattr(torch, tensor.dtype.name), tensor.shape)
    return {name: to_tensor(name, value) for name, value in save(copies).items()}


def _adapter_layouts(model: Any, stand_ins: _StateDict, prefix: str) -> Iterator[SavedLayout]:
    """The folder of all its adapters, then the subfolder of each."""
    trainable = {unwrapped(name) for name, value in model.named_parameters() if value.requires_grad}
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    adapters = {
        adapter: _adapter_state(model, adapter, stand_ins)
        for adapter in sorted(model.peft_config, key=lambda adapter: adapter not in active)
    }
    # PeftModel has this prefix itself, and transformers adds it for PEFT to read.
    root = "" if is_instance(model, "peft", "PeftModel") else "base_model.model."
    anywhere = {live for renames, _ in adapters.values() for live in renames.values()}

    def layout(subfolders: dict[str, str], alone: str) -> SavedLayout:
        renames: dict[str, str] = {}
        made: Entries = {}
        for adapter, subfolder in subfolders.items():
            start = prefix + subfolder + root
            renames |= {start + saved: prefix + live for saved, live in adapters[adapter][0].items()}
            made |= {start + saved: to_tensor(saved, value) for saved, value in adapters[adapter][1].items()}
        # What trains and is in no adapter is lost by saving, unless the saved tensors are computed from it.
        lost = set() if made else {prefix + name for name in trainable - anywhere}
        unsaved = {prefix + name for name in stand_ins} - set(renames.values()) - lost
        conversions = (Conversion((), lambda _: made, tuple(made)),) if made else ()
        return SavedLayout(renames, frozenset(unsaved), conversions, alone)

    yield layout({adapter: "" if adapter == "default" else f"{adapter}." for adapter in adapters}, "")
    yield from (layout({adapter: ""}, adapter) for adapter in adapters)


def _adapter_state(model: Any, adapter: str, stand_ins: _StateDict) -> tuple[dict[str, str], _StateDict]:
    torch, config = sys.modules["torch"], model.peft_config[adapter]
    save = partial(
        importlib.import_module("peft.utils").get_peft_model_state_dict,
        model,
        adapter_name=adapter,
        save_embedding_layers=False,  # by default it asks the model hub
    )
    settings = dict(vars(config))  # AdaLoRA rewrites them
    devices = {each.device.index for each in model.parameters() if each.is_cuda}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):  # a prompt encoder is run, and may have dropout
            with suppress(NotImplementedError, RuntimeError):
                renames, computed = _traced(stand_ins, save(dict(stand_ins)))
                if not any(each.is_meta for each in computed.values()):
                    return renames, computed
            state = {unwrapped(name): value for name, value in model.state_dict().items()}
            return _traced(state, save(dict(state)))  # it needs the values, to prune them for example
    finally:
        vars(config).update(settings)


def _stand_ins(tensors: Entries, prefix: str) -> _StateDict:
    torch = sys.modules["torch"]
    return {
        name.removeprefix(prefix): torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device="meta")
        for name, x in tensors.items()
    }


def _traced(given: _StateDict, saved: _StateDict) -> tuple[dict[str, str], _StateDict]:
    """The live name of each tensor that was only renamed, and the tensors that were computed."""
    names = {id(value): name for name, value in given.items()}
    renames = {name: names[id(value)] for name, value in saved.items() if id(value) in names}
    return renames, {name: value for name, value in saved.items() if name not in renames}
