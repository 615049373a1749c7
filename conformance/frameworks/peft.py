"""Asks PEFT what it would save of a model's adapters, under which names, and how it would merge them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import layer as lora
from peft.utils import get_peft_model_state_dict

from conformance.frameworks import random_state
from conformance.frameworks.saved_layout import LowRank, SavedLayout, ready_made
from conformance.frameworks.torch.formats import product_format
from conformance.frameworks.torch.saving import StateDict, traced
from conformance.tensors.arrays import to_tensor
from conformance.tensors.digests import Entries
from conformance.tensors.names import dotted, unwrapped

_ROUNDOFF = {"float32": 0.0, "tf32": 2.0**-10, "bfloat16": 2.0**-8}


def layouts(model: Any, stand_ins: StateDict, prefix: str) -> Iterator[SavedLayout]:
    """The folder of all its adapters, then the subfolder of each."""
    trainable = {unwrapped(name) for name, value in model.named_parameters() if value.requires_grad}
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    adapters = {
        adapter: _adapter_state(model, adapter, stand_ins)
        for adapter in sorted(model.peft_config, key=lambda adapter: adapter not in active)
    }
    # PeftModel has this prefix itself, and transformers adds it for PEFT to read.
    root = "" if isinstance(model, PeftModel) else "base_model.model."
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
        return SavedLayout(renames, frozenset(unsaved), ready_made(made), alone)

    yield layout({adapter: "" if adapter == "default" else f"{adapter}." for adapter in adapters}, "")
    yield from (layout({adapter: ""}, adapter) for adapter in adapters)


def low_ranks(model: torch.nn.Module) -> Iterator[tuple[str, LowRank]]:
    """By the name of each second factor. Kinds that merge in ways of their own are left out."""
    for path, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, lora.Linear | lora.Embedding | lora.Conv1d | lora.Conv2d | lora.Conv3d):
            continue
        factors = {f"lora_B.{name}.weight": (name, x.weight) for name, x in layer.lora_B.items()}
        factors |= {f"lora_embedding_B.{name}": (name, x) for name, x in layer.lora_embedding_B.items()}
        for key, (name, factor) in factors.items():
            is_dora = layer.use_dora.get(name) and factor.dtype == torch.float32
            if is_dora or name not in layer.lora_variant:
                yield unwrapped(dotted(path, key)), _low_rank(layer, name, factor)


def _low_rank(layer: Any, adapter: str, factor: torch.Tensor) -> LowRank:
    is_active = adapter in layer.active_adapters and not layer.disable_adapters
    scale = float(layer.scaling[adapter]) if is_active and adapter not in layer.merged_adapters else 0.0
    is_transposed = isinstance(layer, lora.Embedding) or bool(getattr(layer, "fan_in_fan_out", False))
    products = product_format("conv" if factor.ndim > 2 else "matmul", factor.device)
    roundoff = _ROUNDOFF[products] if factor.dtype == torch.float32 else 0.0
    return LowRank(scale, is_active, is_transposed, roundoff)


def _adapter_state(model: Any, adapter: str, stand_ins: StateDict) -> tuple[dict[str, str], StateDict]:
    config = model.peft_config[adapter]
    # By default it asks the model hub whether to save the embeddings.
    save = partial(get_peft_model_state_dict, model, adapter_name=adapter, save_embedding_layers=False)
    settings = dict(vars(config))  # AdaLoRA rewrites them
    try:
        with torch.no_grad(), random_state.preserved():  # a prompt encoder is run, and may have dropout
            with suppress(NotImplementedError, RuntimeError):
                renames, computed = traced(stand_ins, save(dict(stand_ins)))
                if not any(each.is_meta for each in computed.values()):
                    return renames, computed
            state = {unwrapped(name): value for name, value in model.state_dict().items()}
            return traced(state, save(dict(state)))  # it needs the values, to prune them for example
    finally:
        vars(config).update(settings)
