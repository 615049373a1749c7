"""Takes the randomness out of a step: by repeating another run's draws, or by holding them still."""

from collections.abc import Hashable
from typing import Any

import torch

from conformance.frameworks.torch.operations import (
    Intercepting,
    dropout_argument,
    is_draw,
    is_truncation,
    name_of,
    named_arguments,
)
from conformance.frameworks.trial import CannotRun, Draws


def drawn(op: Any, result: Any) -> tuple[Hashable, torch.Tensor | None]:
    """What to know a draw by, and its values. A fused kernel shows none."""
    values = result[1] if name_of(op) == "native_dropout" else result
    name = "bernoulli_" if name_of(op) == "native_dropout" else name_of(op)  # which is dropout on the CPU
    return ((name, values.shape), values) if isinstance(values, torch.Tensor) else (name, None)


class Redrawing(Intercepting):
    """A generator gives other numbers in another dtype or layout. Truncations are repeated too."""

    def __init__(self, draws: Draws, *, is_strict: bool) -> None:
        super().__init__()
        self._draws, self._is_strict = {key: iter(each) for key, each in draws.items()}, is_strict

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not (is_draw(op, args, kwargs) or is_truncation(op, args, kwargs)):
            return result
        if (theirs := next(self._draws.get(drawn(op, result)[0], iter(())), None)) is not None:
            return _dropped(args, theirs) if name_of(op) == "native_dropout" else result.copy_(theirs)
        if self._is_strict and is_draw(op, args, kwargs):
            raise CannotRun(f"{name_of(op)} draws other random numbers in float64")
        return result


class Stilling(Intercepting):
    """Dropout keeps everything, and other real draws are constants, so that no row has a luck of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.is_random = False

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if rate := dropout_argument(op):
            return op(**named_arguments(op, args, kwargs) | {rate: 0.0})
        result = op(*args, **kwargs)
        if not is_draw(op, args, kwargs):
            return result
        given = named_arguments(op, args, kwargs)
        match name_of(op):
            case "native_dropout":
                return _dropped(args, torch.ones_like(result[1]))
            case "bernoulli_" if result.is_floating_point() and isinstance(given["p"], float):
                return result.fill_(given["p"])
            case "uniform_" | "rand" | "rand_like":
                return result.fill_(0.25 * given.get("from", 0) + 0.75 * given.get("to", 1))
            case "normal_" | "randn" | "randn_like":
                return result.fill_(given.get("mean", 0) + 0.5 * given.get("std", 1))
        self.is_random = True
        return result


def _dropped(args: Any, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values, rate, is_training = args
    mask = mask.to(values.device, torch.bool)
    return (values if is_training is False else values * mask / (1 - rate or 1)), mask
