"""Asks transformers and PEFT how they would save a live model. They are shown stand-ins, not its tensors."""

import warnings

import torch
from torch import nn

from conformance import frameworks
from conformance.frameworks.saved_layout import SavedLayout
from conformance.tensors.arrays import is_instance, loaded
from conformance.tensors.digests import Entries
from conformance.tensors.names import unwrapped

StateDict = dict[str, torch.Tensor]


def layouts_of(
    module: nn.Module, tensors: Entries, prefix: str, *, is_merged: bool = False
) -> list[SavedLayout]:
    """The ways in which the module may have been saved, the likeliest first. `prefix` is on all its names."""
    # Within DDP or torch.compile, the model is the innermost module that has no name of its own.
    *_, model = (inner for name, inner in module.named_modules() if not name or not unwrapped(f"{name}."))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if is_merged:
                model = getattr(model, "get_base_model", lambda: model)()
            elif loaded("peft") and getattr(model, "peft_config", None):
                return list(frameworks.peft.layouts(model, _stand_ins(tensors, prefix), prefix))
            if is_instance(model, "transformers.modeling_utils", "PreTrainedModel"):
                return [frameworks.transformers.layout(model, _stand_ins(tensors, prefix), prefix)]
    except Exception:  # another version, or a model that cannot be saved: unmatched names then fail the check
        return []
    return []


def _stand_ins(tensors: Entries, prefix: str) -> StateDict:
    return {
        name.removeprefix(prefix): torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device="meta")
        for name, x in tensors.items()
    }


def traced(given: StateDict, saved: StateDict) -> tuple[dict[str, str], StateDict]:
    """The live name of each tensor that was only renamed, and the tensors that were computed."""
    names = {id(value): name for name, value in given.items()}
    renames = {name: names[id(value)] for name, value in saved.items() if id(value) in names}
    return renames, {name: value for name, value in saved.items() if name not in renames}
