"""Reads an optimizer's groups, and spells their settings as the spec does."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, get_args

from msgspec import Struct, structs

from conformance import frameworks
from conformance.errors import InputError
from conformance.spec import LBFGS, Optimizer

# An update is replayed one parameter at a time, and L-BFGS ties them all together.
KINDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in get_args(Optimizer) if kind is not LBFGS}
_COUNTS = {x.name for kind in KINDS.values() for x in structs.fields(kind) if type(x.default) is int}
_PAIRS = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step", "max_step"),
}


class ParamGroup(Struct, frozen=True, omit_defaults=True):
    optimizer: Optimizer
    params: tuple[str, ...]
    base_lr: float = 0.0  # what a schedule started from, which is the scale of its rounding


def read_groups(optimizer: Any, names: Mapping[int, str]) -> tuple[ParamGroup, ...] | None:
    """Of a PyTorch or MegEngine optimizer, given its parameters' names by id. None for an unknown kind."""
    theirs = (
        each for each in type(optimizer).__mro__ if each.__module__.startswith(("torch.", "megengine."))
    )
    kind = KINDS.get(next(theirs, object).__name__.lower())
    if kind is None:
        return None
    groups = []
    for group in optimizer.param_groups:
        by_dtype = defaultdict(list)
        for param in group["params"]:
            if id(param) in names:
                by_dtype[param.dtype].append(names[id(param)])
        for dtype, members in by_dtype.items():
            try:
                found = _from_group(kind, {"nesterov": getattr(optimizer, "nesterov", False)} | group, dtype)
            except InputError:  # the framework allows values that the spec does not
                return None
            groups.append(ParamGroup(found, tuple(members), float(group.get("initial_lr", 0.0))))
    return tuple(groups)


def _from_group(kind: Any, group: dict[str, Any], dtype: Any) -> Optimizer:
    if kind is KINDS["adam"] and group.get("decoupled_weight_decay"):
        kind = KINDS["adamw"]
    if kind is KINDS["adafactor"]:
        eps1, eps2 = group["eps"]
        group |= {"eps1": frameworks.torch.watcher.epsilon(dtype) if eps1 is None else eps1, "eps2": eps2}
    group["match_rms_adamw"] = group.get("adjust_lr_fn") == "match_rms_adamw"
    fields = {key: value for key, value in unpaired(group).items() if key in kind.__struct_fields__}
    return optimizer_from(kind, fields)


def optimizer_from(kind: Any, fields: dict[str, Any]) -> Optimizer:
    optimizer: Optimizer = kind(
        **{key: int(x) if key in _COUNTS else plain_number(x) for key, x in fields.items()}
    )
    return optimizer


def unpaired(values: dict[str, Any]) -> dict[str, Any]:
    for key in values.keys() & _PAIRS.keys():
        pair = values.pop(key)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise InputError(f"settings: {key} should be two numbers")
        values.update(zip(_PAIRS[key], pair, strict=True))
    return values


def plain_number(value: Any) -> Any:
    """Numbers become floats, whichever framework's scalars they were."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        return value
    if math.prod(getattr(value, "shape", ())) != 1:
        raise InputError(f"settings: an array of shape {tuple(value.shape)} stands where one number should")
    return float(value)
