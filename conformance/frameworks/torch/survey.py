"""Notes what kind of step it is, from the operations that it runs."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from conformance.frameworks.torch.draws import drawn
from conformance.frameworks.torch.operations import (
    Intercepting,
    in_backward,
    is_draw,
    is_truncation,
    name_of,
    named_arguments,
    reals,
    unit_of,
)
from conformance.frameworks.trial import Labels, Survey

_ROUTING = ("topk", "argmax", "sort", "multinomial", "max.dim")


class Surveying(Intercepting):
    def __init__(self, survey: Survey, passes_done: Callable[[], int]) -> None:
        super().__init__()
        self._survey, self._passes_done = survey, passes_done
        self._live: dict[int, int] = {}
        self._held = 0
        self._has_chosen = False

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, name, survey = op(*args, **kwargs), name_of(op), self._survey
        for output in reals(result):
            survey.unit = max(survey.unit, unit_of(output, op) if output.dtype.itemsize > 1 else 0)
            self._count(output)
        if is_draw(op, args, kwargs) or is_truncation(op, args, kwargs):
            key, values = drawn(op, result)
            survey.draws.setdefault(key, []).append(None if values is None else values.clone())
        if is_draw(op, args, kwargs):
            survey.is_random = True
            survey.has_routing |= isinstance(result, torch.Tensor) and result.numel() == 1
        if "batch_norm" in name:
            survey.has_batch_norm |= bool(named_arguments(op, args, kwargs).get("training"))
        # A choice that only feeds a metric, such as accuracy, is followed by no product.
        self._has_chosen |= name in _ROUTING or op.__name__ in _ROUTING
        survey.has_routing |= self._has_chosen and name.endswith("mm") and not in_backward()
        self._has_chosen &= not in_backward()
        if name.startswith("nll_loss"):
            self._note_labels(named_arguments(op, args, kwargs), result, is_backward="backward" in name)
        return result

    def _note_labels(self, given: dict[str, Any], result: Any, *, is_backward: bool) -> None:
        is_valid = given["target"] != given["ignore_index"]
        labels = Labels(given["target"].where(is_valid, -1).cpu().numpy(), self._passes_done())
        if not is_backward:
            self._survey.labels.append(labels)
            return
        weights = -result.sum(1 if result.ndim > 1 else 0)[is_valid]
        is_even = weights.numel() and bool((weights == weights[0]).all())
        self._survey.weighed.append(labels._replace(weight=float(weights[0]) if is_even else None))

    def _count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._live:
            self._live[id(storage)] = tensor.numel()
            self._held += tensor.numel()
            self._survey.peak = max(self._survey.peak, self._held)
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self._held -= self._live.pop(key)
