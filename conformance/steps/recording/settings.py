"""The settings of one update: read from an optimizer, or stated by the user."""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, get_args

from msgspec import Struct, structs

from conformance.errors import InputError, unknown
from conformance.spec import ClipNorm, ClipValue, Optimizer
from conformance.spec.precision import PrecisionName

KINDS: dict[str, Any] = {kind.__name__.lower(): kind for kind in get_args(Optimizer)}
_COUNTS = {x.name for kind in KINDS.values() for x in structs.fields(kind) if type(x.default) is int}
_PAIRS = {
    "betas": ("beta1", "beta2"),
    "etas": ("eta_minus", "eta_plus"),
    "step_sizes": ("min_step", "max_step"),
}
_CLIPS: dict[str, type[ClipNorm | ClipValue]] = {"clip_norm": ClipNorm, "clip_value": ClipValue}
_PRECISIONS: dict[str, PrecisionName] = {"bfloat16": "bf16", "float16": "fp16"}
_PRECISIONS |= {name: name for name in get_args(PrecisionName)}
_OF_THE_LOOP = (*_CLIPS, "loss_scale", "precision")
_SETTINGS = {"optimizer", "groups", *_OF_THE_LOOP}.union(*(kind.__struct_fields__ for kind in KINDS.values()))


class ParamGroup(Struct, frozen=True, omit_defaults=True):
    optimizer: Optimizer
    params: tuple[str, ...]
    base_lr: float = 0.0  # what a schedule started from, which is the scale of its rounding


class Settings(Struct, frozen=True, omit_defaults=True):
    groups: tuple[ParamGroup, ...] = ()  # a parameter in none of them is not updated
    clip: ClipNorm | ClipValue | None = None

    def by_param(self) -> dict[str, ParamGroup]:
        return {name: group for group in self.groups for name in group.params}


class Stated(Struct, frozen=True):
    """What `record(settings=...)` says of one step."""

    groups: tuple[ParamGroup, ...] | None
    clip: ClipNorm | ClipValue | None
    loss_scale: float
    precision: PrecisionName | None


def stated(settings: Mapping[str, Any], params: Iterable[str], done: int) -> Stated:
    """A value may be a function of the number of steps done, as an Optax schedule is."""
    values = _evaluated(settings, done)
    loop = {key: values.pop(key) for key in _OF_THE_LOOP if key in values}
    clips = [kind(loop[key]) for key, kind in _CLIPS.items() if loop.get(key) is not None]
    if len(clips) > 1:
        raise InputError("settings: give clip_norm or clip_value, not both")
    scale = loop.get("loss_scale", 1.0)
    if not (isinstance(scale, float) and 0 < scale < math.inf):
        raise InputError(f"settings: loss_scale is {scale!r}, not a positive number")
    if values and "optimizer" not in values:
        for key in values.keys() - _SETTINGS:
            raise unknown("setting", key, _SETTINGS)
        raise InputError(
            f"settings: {next(iter(values))!r} needs 'optimizer' beside it; "
            f"only {', '.join(_OF_THE_LOOP)} can stand alone"
        )
    precision = str(loop.get("precision") or "").removeprefix("torch.")
    if precision and precision not in _PRECISIONS:
        raise unknown("precision", precision, _PRECISIONS)
    groups = _groups(values, list(params), done) if values else None
    return Stated(groups, clips[0] if clips else None, scale, _PRECISIONS.get(precision))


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


def _from_group(kind: Any, group: dict[str, Any], dtype: object) -> Optimizer:
    if kind is KINDS["adam"] and group.get("decoupled_weight_decay"):
        kind = KINDS["adamw"]
    if kind is KINDS["adafactor"]:
        eps1, eps2 = group["eps"]
        group |= {"eps1": sys.modules["torch"].finfo(dtype).eps if eps1 is None else eps1, "eps2": eps2}
    group["match_rms_adamw"] = group.get("adjust_lr_fn") == "match_rms_adamw"
    fields = {key: value for key, value in _unpaired(group).items() if key in kind.__struct_fields__}
    return _built(kind, fields)


def _groups(values: dict[str, Any], params: list[str], done: int) -> tuple[ParamGroup, ...]:
    overrides = values.pop("groups", {})
    if not isinstance(overrides, Mapping):
        raise InputError("settings: 'groups' should map globs of parameter names to settings")
    for glob in overrides:
        if not any(fnmatchcase(name, glob) for name in params):
            raise unknown("parameter glob", glob, params)
    members = defaultdict(list)
    for name in params:
        members[next((glob for glob in overrides if fnmatchcase(name, glob)), None)].append(name)
    return tuple(
        ParamGroup(_declared(values | _evaluated(overrides.get(glob, {}), done)), tuple(names))
        for glob, names in members.items()
        if overrides.get(glob, {}) is not None  # None freezes
    )


def _declared(values: dict[str, Any]) -> Optimizer:
    name = str(values.pop("optimizer")).lower()
    if name not in KINDS:
        raise unknown("optimizer", name, KINDS)
    for key in values.keys() - {*KINDS[name].__struct_fields__}:
        raise unknown("setting", key, (*KINDS[name].__struct_fields__, *_OF_THE_LOOP, "groups"))
    if "lr" not in values:
        raise InputError("settings: 'lr' is missing")
    return _built(KINDS[name], values)


def _built(kind: Any, fields: dict[str, Any]) -> Optimizer:
    optimizer: Optimizer = kind(**{key: int(x) if key in _COUNTS else _plain(x) for key, x in fields.items()})
    return optimizer


def _evaluated(settings: object, done: int) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise InputError(f"settings: expected a mapping, not {type(settings).__name__}")
    if isinstance(kind := settings.get("optimizer"), type):  # or it would be called, as a schedule is
        raise InputError(f"settings: 'optimizer' takes a name, as in {kind.__name__.lower()!r}")
    for key, value in settings.items():
        if inspect.isfunction(value) and not inspect.signature(value).parameters:
            raise InputError(f"settings: the function for {key!r} should take the number of steps done")
    return _unpaired({key: _plain(x(done) if callable(x) else x) for key, x in settings.items()})


def _unpaired(values: dict[str, Any]) -> dict[str, Any]:
    for key in values.keys() & _PAIRS.keys():
        pair = values.pop(key)
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise InputError(f"settings: {key} should be two numbers")
        values.update(zip(_PAIRS[key], pair, strict=True))
    return values


def _plain(value: Any) -> Any:
    """Numbers become floats, whichever framework's scalars they were."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        return value
    if math.prod(getattr(value, "shape", ())) != 1:
        raise InputError(f"settings: an array of shape {tuple(value.shape)} stands where one number should")
    return float(value)
