"""Draws the arguments of any spec: switches and words from its annotations, and numbers from one table."""

from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from conformance.curation.fuzz.choices import Picker
from conformance.spec.base import Spec

S = TypeVar("S", bound=Spec)

# Beside an argument's default. They are values that people train with, and the ends of each range.
_NUMBERS: dict[str, tuple[Any, ...]] = {
    "lr": (0.1, 0.5, 0.01, 0.001),
    "momentum": (0.9, 0.9, 0.5),
    "dampening": (0.0, 0.0, 0.5),
    "weight_decay": (0.0, 0.1),
    "beta1": (0.5, 0.0),
    "beta2": (0.95, 0.5),
    "beta3": (0.9,),
    "eps": (1e-3,),
    "rho": (0.5,),
    "alpha": (0.5,),
    "momentum_decay": (0.1,),
    "lr_decay": (0.1,),
    "initial_accumulator_value": (0.1,),
    "eta_minus": (0.25,),
    "eta_plus": (2.0,),
    "min_step": (0.05,),
    "max_step": (0.1,),
    "lambd": (0.1,),
    "t0": (0.0, 2.0),
    "beta2_decay": (-0.5,),
    "eps1": (1e-3,),
    "eps2": (1.0,),
    "d": (2.0,),
    "ns_steps": (1, 2),
    "history_size": (1, 2, 5),
    "limit": (0.1, 1.0, 0.01, 100.0),
    "scale": (1.0, 8.0, 1000.0),
    "growth_factor": (1.5,),
    "backoff_factor": (0.25,),
    "growth_interval": (1, 2),
    "decay": (0.9, 0.5, 0.999, 0.0, 1.0),
    "steps": (2, 1, 5, 100),
    "start": (0.5, 0.1, 0.0, 1.0),
    "milestones": ((1,), (1, 2), (2, 4), (4, 4)),
    "gamma": (0.5,),
    "final_lr": (1e-4,),
    "label_smoothing": (0.1,),
    "z_loss": (0.0, 0.0, 0.01),
    "delta": (0.25,),
    "margin": (0.5,),
    "slope": (0.2, -0.5, 0.0),
    "factor": (2.0, 0.3, -1.0),
    "cap": (1.0, 5.0, 30.0),
    "soft_cap": (None, 2.0),
    "window": (None, 1, 2, 16),
    "rate": (0.5, 0.1),
    "base": (100.0,),
    "rotary_base": (None, 10_000.0),
    "balance": (0.01,),
    "history": (1, 4),
}


def built(pick: Picker, kind: type[S], **given: Any) -> S:
    """Raises `InputError` if the arguments do not go together."""
    own = pick.within(kind.__name__.lower())
    drawn = {name: own(name, *options) for name, options in _options(kind).items() if name not in given}
    return kind(**given, **drawn)


def one_of(pick: Picker, name: str, *kinds: type[S] | None) -> type[S] | None:
    named = {kind and kind.__name__.lower(): kind for kind in kinds}
    return named[pick(name, *(kind and kind.__name__.lower() for kind in kinds))]


@cache
def _options(kind: type[Spec]) -> dict[str, tuple[Any, ...]]:
    found = {}
    for field in msgspec.structs.fields(kind):
        default = () if field.required else (field.default,)
        if field.type is bool:
            found[field.name] = (*default, *default, not field.default)
        elif get_origin(field.type) is Literal:
            found[field.name] = (*default, *(x for x in get_args(field.type) if x not in default))
        elif field.name in _NUMBERS:
            found[field.name] = (*default, *_NUMBERS[field.name])
    return found
