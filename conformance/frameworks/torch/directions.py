"""Widens a new run's weights, and moves them along random directions."""

import math

import torch
from torch import nn

from conformance.frameworks.torch import ranks
from conformance.frameworks.torch.devices import widened
from conformance.frameworks.torch.noise import Normals
from conformance.frameworks.torch.parts import Parts
from conformance.frameworks.trial import move_scale, shake_size


def widen(parts: Parts, shared: set[int]) -> None:
    """In place, so that optimizers and hooks keep their tensors. What is the caller's is widened on use."""
    for module in parts.modules.values():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module.require_backward_grad_sync = False  # its buckets are narrow, so the mean is taken later
    for root in parts.roots:
        if any(hasattr(param, "full_tensor") for param in root.parameters()):
            root.double()
    for tensor in (*parts.params.values(), *parts.buffers().values()):
        is_narrow = tensor.dtype not in (torch.float64, torch.complex128)
        if id(tensor) not in shared and is_narrow and (tensor.is_floating_point() or tensor.is_complex()):
            tensor.grad = None
            _replace_values(tensor, widened(tensor.data))


def _replace_values(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """A plug-in's tensor cannot be given data on the CPU, so it trades places with one that has them."""
    if values.device == tensor.device or torch._has_compatible_shallow_copy_type(tensor, values):
        tensor.data = values
        return
    other = torch.Tensor._make_subclass(type(tensor), values, tensor.requires_grad)
    vars(other).update(vars(tensor))
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    torch.utils.swap_tensors(tensor, other)
    for name in filter(hooks.get, hooks):
        setattr(tensor, name, hooks[name])


class Directions:
    """One for each parameter, of its own size, and the same in every trial."""

    def __init__(self, parts: Parts) -> None:
        self._params = parts.params
        self._sizes: dict[str, float] = {}
        # By definition an embedding's padding row gets no gradient, even where it is read.
        tables = (each for each in parts.modules.values() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        self._fixed_rows = {id(each.weight): each.padding_idx for each in tables}

    def shake(self, name: str) -> None:
        self._add(name, "shake", shake_size(self._rms(name)))

    def move(self, name: str, size: float) -> None:
        self._add(name, "move", size * self._size(name))

    def slope(self, name: str, grad: torch.Tensor, length: float) -> tuple[float, float]:
        """The gradient along the direction, and the length of the terms of that sum."""
        pairs = zip(
            grad.reshape(-1).split(1 << 18), self._of(name, "move").view(-1).split(1 << 18), strict=True
        )
        along = sum(float(torch.dot(part.real, direction.to(part.real))) for part, direction in pairs)
        return along * self._size(name), length * self._size(name)

    def _size(self, name: str) -> float:
        return move_scale(self._rms(name))

    def _rms(self, name: str) -> float:
        if name not in self._sizes:
            param = self._params[name]
            self._sizes[name] = ranks.length(param) / math.sqrt(param.numel() or 1)
        return self._sizes[name]

    def _add(self, name: str, purpose: str, size: float) -> None:
        param = self._params[name]
        param.detach().add_(ranks.sharded_like(self._of(name, purpose), param), alpha=size)

    def _of(self, name: str, purpose: str) -> torch.Tensor:
        param = self._params[name]
        direction = Normals(f"{purpose} {name}").like(param)
        if (row := self._fixed_rows.get(id(param))) is not None:
            direction = direction.clone()
            direction[row] = 0
        return direction
