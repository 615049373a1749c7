"""Notes what kind of step it is, from the operations that it runs."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from conformance.frameworks.torch.devices import widened
from conformance.frameworks.torch.draws import drawn
from conformance.frameworks.torch.operations import (
    Intercepting,
    in_backward,
    is_draw,
    is_real,
    is_truncation,
    name_of,
    named_arguments,
    reals,
    unit_of,
)
from conformance.frameworks.torch.parts import Parts
from conformance.frameworks.trial import Survey, Weighing

_LOSS_NODES = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy")
_ROUTING = ("topk", "argmax", "sort", "multinomial", "max.dim")


class Surveying(Intercepting):
    def __init__(self, survey: Survey, passes_done: Callable[[], int]) -> None:
        super().__init__()
        self._names: dict[int, str] = {}  # of what is followed, by id
        self._has_started = False
        self._survey, self._passes_done = survey, passes_done
        self._live: dict[int, int] = {}
        self._held = 0
        self._has_chosen = False

    @contextmanager
    def following(self, parts: Parts) -> Iterator[None]:
        """Notes their order. Hooks show it where no parameter does, as under FSDP."""
        self._names = parts.module_names() | {id(param): name for name, param in parts.params.items()}

        def start(module: object, _: object) -> None:
            if id(module) in self._names and not self._has_started:
                self._has_started = True
                self._survey.ran.clear()  # of a penalty or a copy, which takes them as they are listed

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(start),
            hooks.register_module_forward_hook(lambda module, *_: self._note_use([module])),
        ):
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():  # here, as a weight's first use may be a view
            self._note_use(args)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def _note_use(self, used: Any) -> None:
        if not in_backward():
            self._survey.ran.update((self._names[id(x)], None) for x in used if id(x) in self._names)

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
        if in_backward():
            self._weigh(op, args, result)
        elif name.startswith("nll_loss"):
            given = named_arguments(op, args, kwargs)
            labels = given["target"].where(given["target"] != given["ignore_index"], -1)
            survey.labels.append(labels.cpu().numpy())
        elif name == "gather" and args[2].ndim > 1 and args[2].shape[-1] == 1:
            survey.picked.append(args[2].cpu().numpy().copy())
        return result

    def _weigh(self, op: Any, args: Any, result: Any) -> None:
        """The backward of a sum hands on one number, expanded."""
        node: Any = torch._C._current_autograd_node()
        kind, scalars = node.name() if node else "", [each for each in reals(args) if not each.ndim]
        if has_labels := name_of(op) == "_log_softmax_backward_data":
            weights = -args[0].sum(args[2])
        elif kind == "MeanBackward0" and is_real(result):
            weights = result
        elif kind.startswith(_LOSS_NODES) and scalars and is_real(result):
            weights = (scalars[0] / (result.numel() if node._saved_reduction == 1 else 1)).expand(
                result.shape
            )
        elif expanded := [x for x in reals(args) if x.numel() > 1 and not any(x.squeeze().stride())]:
            is_weighed = is_real(result) and result.shape == expanded[0].shape and _even(result) is not None
            weights = result if is_weighed else expanded[0]
        else:
            return
        counts = weights.numel(), int(weights.count_nonzero())
        self._survey.weighings.append(Weighing(self._passes_done(), has_labels, *counts, _even(weights)))

    def _count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._live:
            self._live[id(storage)] = tensor.numel()
            self._held += tensor.numel()
            self._survey.peak = max(self._survey.peak, self._held)
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self._held -= self._live.pop(key)


def _even(weights: torch.Tensor) -> float | None:
    """The one value that they have where they are not zero."""
    if not (values := widened(weights[weights != 0])).numel():
        return None
    mean = float(values.mean())
    return mean if float((values - mean).abs().max()) <= max(unit_of(weights), 2**-18) * abs(mean) else None
