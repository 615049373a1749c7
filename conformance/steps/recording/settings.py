"""The settings of one update: read from an optimizer, or stated by the user."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, get_args

from msgspec import Struct

from conformance.errors import InputError, unknown
from conformance.frameworks.param_groups import KINDS, ParamGroup, optimizer_from, plain_number, unpaired
from conformance.spec import ClipNorm, ClipValue, Optimizer
from conformance.spec.precision import PrecisionName

_CLIPS: dict[str, type[ClipNorm | ClipValue]] = {"clip_norm": ClipNorm, "clip_value": ClipValue}
_PRECISIONS: dict[str, PrecisionName] = {"bfloat16": "bf16", "float16": "fp16"}
_PRECISIONS |= {name: name for name in get_args(PrecisionName)}
_OF_THE_LOOP = (*_CLIPS, "loss_scale", "precision")
_SETTINGS = {"optimizer", "groups", *_OF_THE_LOOP}.union(*(kind.__struct_fields__ for kind in KINDS.values()))


class UpdateSettings(Struct, frozen=True, omit_defaults=True):
    groups: tuple[ParamGroup, ...] = ()  # a parameter in none of them is not updated
    clip: ClipNorm | ClipValue | None = None

    def by_param(self) -> dict[str, ParamGroup]:
        return {name: group for group in self.groups for name in group.params}


class StatedSettings(Struct, frozen=True):
    """What `record(settings=...)` says of one step."""

    groups: tuple[ParamGroup, ...] | None
    clip: ClipNorm | ClipValue | None
    loss_scale: float
    precision: PrecisionName | None


def stated(settings: Mapping[str, Any], params: Iterable[str], done: int) -> StatedSettings:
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
    return StatedSettings(groups, clips[0] if clips else None, scale, _PRECISIONS.get(precision))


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
    return optimizer_from(KINDS[name], values)


def _evaluated(settings: object, done: int) -> dict[str, Any]:
    if not isinstance(settings, Mapping):
        raise InputError(f"settings: expected a mapping, not {type(settings).__name__}")
    if isinstance(kind := settings.get("optimizer"), type):  # or it would be called, as a schedule is
        raise InputError(f"settings: 'optimizer' takes a name, as in {kind.__name__.lower()!r}")
    for key, value in settings.items():
        if inspect.isfunction(value) and not inspect.signature(value).parameters:
            raise InputError(f"settings: the function for {key!r} should take the number of steps done")
    return unpaired({key: plain_number(x(done) if callable(x) else x) for key, x in settings.items()})
