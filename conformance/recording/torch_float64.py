"""Runs a PyTorch user's own step function in float64, and leaves no trace of having done so."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from conformance.errors import InputError
from conformance.weights import random_state


class _ReachedOptimizer(BaseException):
    """Ends the step before it can move a slot or a scheduler. No `except Exception` catches it."""


@contextmanager
def widened(model: Any) -> Iterator[None]:
    """Inside, the module holds float64 copies of its tensors. The originals are not touched."""
    torch: Any = sys.modules["torch"]
    if any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise InputError("float64: a distributed model cannot be run twice; record it in one process")
    copies: dict[int, Any] = {}  # by the original's id, so that ties hold

    def copy(tensor: Any) -> Any:
        if tensor is not None and id(tensor) not in copies:
            wide = tensor.detach().to(torch.float64 if tensor.is_floating_point() else None, copy=True)
            is_param = isinstance(tensor, torch.nn.Parameter)
            copies[id(tensor)] = torch.nn.Parameter(wide, tensor.requires_grad) if is_param else wide
        return copies.get(id(tensor))

    with ExitStack() as stack:
        stack.enter_context(random_state.preserved())
        for param in model.parameters():  # out of reach of the step's zero_grad and clipping
            stack.callback(setattr, param, "grad", param.grad)
            param.grad = None
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                stack.callback(table.update, dict(table))
                table.update({name: copy(tensor) for name, tensor in table.items()})
        yield


def run_until_update(step: Callable[[], object]) -> float:
    """Gives the sum of what was back-propagated."""
    torch: Any = sys.modules["torch"]
    narrow = (torch.float32, torch.float16, torch.bfloat16)
    casts = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
    losses = []

    def widen(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(widen, value))
        if isinstance(value, torch.dtype) and value in narrow:
            return torch.float64
        if not (torch.is_tensor(value) and value.dtype in narrow):
            return value
        return (value.detach() if value.is_leaf else value).double()  # no gradient may reach an original

    # Batches, constants and libraries' own casts (the loss of transformers calls .float()) all pass here.
    class Float64(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
            if function is torch.Tensor.backward:
                losses.append(float(arguments[0].detach().sum()))
            options = {name: widen(value) for name, value in (options or {}).items()}
            return (torch.Tensor.double if function in casts else function)(*widen(arguments), **options)

    def stop(*_: object) -> None:
        raise _ReachedOptimizer

    with ExitStack() as stack:
        # Any optimizer: the recording may have been given none, or one of several.
        stack.enter_context(sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(stop))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(Float64())
        with suppress(_ReachedOptimizer):
            step()
    return sum(losses)
