"""Keeps a number for each row and position of what a step's modules compute, to see what depends on what."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from conformance.frameworks.torch import ranks
from conformance.frameworks.torch.devices import widened
from conformance.frameworks.torch.noise import Normals
from conformance.frameworks.torch.operations import Intercepting, in_backward, name_of, reals, unwatched
from conformance.frameworks.torch.parts import Parts
from conformance.frameworks.trial import Outcome, Tap
from conformance.tensors.arrays import is_instance
from conformance.tensors.tensor import Array


@contextmanager
def tapping(parts: Parts, outcome: Outcome) -> Iterator[None]:
    names, taps = parts.module_names(), outcome.taps

    def tap(module: nn.Module, inputs: object, output: object) -> None:
        if id(module) not in names or in_backward():
            return
        with unwatched():
            given, made = ([x for x in reals(each) if x.ndim > 1 and x.numel()] for each in (inputs, output))
            if not made or torch._C._functorch.is_functorch_wrapped_tensor(made[0]):
                return
            is_time_first = isinstance(module, nn.MultiheadAttention | nn.RNNBase) and not module.batch_first
            shape = tuple(given[0].shape) if is_time_first and given and given[0].ndim == 3 else ()
            length = ranks.length(given[0]) if given else None
            taps.append(found := Tap(names[id(module)], length, _folded(made[0]), [], shape))
            if made[0].grad_fn:
                made[0].register_hook(lambda grad: _note_favoured(found, grad))

    def tap_masked(_: nn.Module, __: object, given: dict[str, Any], output: object) -> None:
        with unwatched():
            mask, made = given.get("attention_mask"), reals(output)
            if isinstance(mask, torch.Tensor) and not mask.all() and made and not in_backward():
                values, kept = _folded(torch.atleast_2d(made[0])), mask.bool().cpu().numpy()
                outcome.masked.append(values[kept] if values.shape == kept.shape else values)

    with ExitStack() as stack:
        for model in (x for x in parts.modules.values() if is_instance(x, "transformers", "PreTrainedModel")):
            stack.enter_context(model.register_forward_hook(tap_masked, with_kwargs=True))
        stack.enter_context(nn.modules.module.register_module_forward_hook(tap))
        stack.enter_context(_Logits(taps))
        yield


class _Logits(Intercepting):
    """They may be no module's output."""

    def __init__(self, taps: list[Tap]) -> None:
        super().__init__()
        self._taps = taps

    def intercept(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name_of(op) == "_log_softmax" and args[0].ndim > 1 and args[0].numel() and not in_backward():
            with unwatched():
                self._taps.append(Tap(None, None, _folded(args[0].movedim(args[1], -1)), []))
        return op(*args, **kwargs)


def _folded(tensor: torch.Tensor) -> Array:
    values = widened(ranks.local(tensor))
    return (values @ Normals(0).like(values[(0,) * (values.ndim - 1)]).double()).detach().cpu().numpy()


def _note_favoured(tap: Tap, grad: torch.Tensor | None) -> None:
    if grad is not None and not tap.favoured:
        with unwatched():
            lowest, place = ranks.local(grad).min(-1)
            tap.favoured.append(place.where(lowest < 0, -1).cpu().numpy())
