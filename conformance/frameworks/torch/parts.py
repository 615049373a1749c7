"""Finds the modules, parameters, optimizers and schedulers of a run, and names them."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from conformance.errors import InputError
from conformance.frameworks import objects, random_state
from conformance.frameworks.trees import params_of
from conformance.frameworks.trial import Param
from conformance.tensors.names import dotted, unwrapped, without_wrappers

_DEEPEST = 5
_HELD_BY_MODULES = (torch.optim.Optimizer, LRScheduler, torch.Tensor, list, tuple, dict)
_LONGEST = 4096  # a longer collection is data


@dataclass
class Parts:
    modules: dict[str, nn.Module] = field(default_factory=dict)  # every layer
    roots: list[nn.Module] = field(default_factory=list)
    params: dict[str, torch.Tensor] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)
    schedulers: dict[str, LRScheduler] = field(default_factory=dict)
    generators: list[object] = field(default_factory=list)

    def buffers(self) -> dict[str, torch.Tensor]:
        """Read anew, as a module may replace one."""
        return {
            dotted(prefix, name): buffer
            for prefix, module in self.modules.items()
            for name, buffer in module.named_buffers(recurse=False)
        }

    def module_names(self) -> dict[int, str]:
        return {id(module): name for name, module in self.modules.items()}

    def surrogates(self) -> list[str]:
        """Declarations for the layers of PyTorch and PEFT whose gradient is by design not the derivative."""
        found = []
        for name, module in self.modules.items():
            kinds = {type(each).__name__ for each in (module, *module._forward_pre_hooks.values())}
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                is_special = module.weight.requires_grad and (module.max_norm or module.scale_grad_by_freq)
                found += [dotted(name, "weight")] if is_special else []
            elif name and kinds & {"SpectralNorm", "_SpectralNorm"}:
                found.append(name)
            elif type(module).__module__ == "peft.tuners.lora.dora":
                found.append(f"{name}:detach")
        return found

    def described(self) -> dict[str, Param]:
        found = {}
        for name, param in self.params.items():
            path = name.split(".")
            outwards = (".".join(path[:length]) for length in reversed(range(len(path))))
            holders = [self.modules[each] for each in outwards if each in self.modules]
            model = next((type(x) for x in holders if not type(x).__module__.startswith("torch.")), None)
            library = model.__module__.partition(".")[0] if model and objects.is_installed(model) else ""
            is_training = not holders or holders[0].training
            found[name] = Param(param.numel(), param.ndim, param.requires_grad, is_training, library)
        return found


def parts_of(run: object) -> Parts:
    """With one model, its tensors have their own names. With several, each name starts with its model's."""
    parts, models, loose = Parts(), {}, {}
    for name, value in _held_in(run):
        if isinstance(value, nn.Module):
            models[name] = value
        elif isinstance(value, torch.optim.Optimizer):
            parts.optimizers[f"optimizer {name}" if name.isdigit() else name] = value
        elif isinstance(value, LRScheduler):
            parts.schedulers[f"scheduler {name}" if name.isdigit() else name] = value
        elif isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad:
            loose[name] = value
        elif random_state.own_state(value) is not None:
            parts.generators.append(value)
    inner = {id(each) for model in models.values() for each in model.modules() if each is not model}
    models = {name: model for name, model in models.items() if id(model) not in inner}
    parts.roots = list(models.values())
    is_alone = sum(any(True for _ in model.parameters()) for model in parts.roots) == 1
    for name, model in models.items():
        prefix = "" if is_alone and any(True for _ in model.parameters()) else name
        parts.modules |= {unwrapped(f"{x}.")[:-1]: each for x, each in model.named_modules(prefix=prefix)}
        parts.params |= without_wrappers(model.named_parameters(prefix))
    for name, optimizer in parts.optimizers.items():
        loose |= {f"{name}.{index}": each for index, each in enumerate(params_of(optimizer))}
    firsts = {id(each): name for name, each in reversed([*parts.params.items(), *loose.items()])}
    parts.params = {name: x for name, x in (loose | parts.params).items() if firsts[id(x)] == name}
    if any(map(nn.parameter.is_lazy, parts.params.values())):
        raise InputError("a lazy module has no weights yet; run one forward pass in build()")
    if not parts.params:
        raise InputError(f"build() returned a {type(run).__name__} that holds no PyTorch parameters")
    return parts


def _held_in(run: object) -> Iterator[tuple[str, Any]]:
    """Each object once, under its shortest name."""
    waiting, seen = deque([("", run, 0)]), {id(run)}
    while waiting:
        name, value, depth = waiting.popleft()
        inner = getattr(value, "optimizer", None) if isinstance(value, torch.optim.Optimizer) else None
        if isinstance(inner, torch.optim.Optimizer):  # Accelerate's and Lightning's only hand on to it
            below: Mapping[Any, Any] = {"": inner}
        else:
            yield name or "model", value
            below = _contents(value, name) if depth < _DEEPEST else {}
        for key, each in below.items() if len(below) <= _LONGEST else ():
            if not objects.is_plain(each) and id(each) not in seen:
                seen.add(id(each))
                waiting.append((dotted(name, str(key)), each, depth + 1))


def _contents(value: Any, name: str) -> Mapping[Any, Any]:
    if isinstance(value, torch.Tensor | torch.optim.Optimizer | LRScheduler | Dataset | DataLoader):
        return {}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(_LONGEST + 1)), value, strict=False))
    if isinstance(value, nn.Module):  # it may hold its own optimizer, or layers that it has not registered
        return {
            dotted(prefix, key): each
            for prefix, module in value.named_modules()
            for key, each in vars(module).items()
            if isinstance(each, _HELD_BY_MODULES) and not key.startswith("_")
        }
    return {} if objects.is_closed(value, name) else objects.attributes(value)
