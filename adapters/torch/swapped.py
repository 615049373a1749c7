"""Trainers with a user's layer, loss or compiler in place of PyTorch's."""

import fnmatch
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from conformance import spec
from conformance.adapter import BadComponent
from conformance.spec import Batch, Case, State, StepResult

from ..components import Component, Role
from ..layers import array_names
from .arithmetic import weight_dtype
from .evidence import Evidence, Phase, Watch
from .execution import Execution, Strategy
from .losses import weights_and_ignored
from .model import Network, build_network, named_layers
from .modes import compiled
from .refusals import noting_refusals
from .trainer import TorchTrainer

_COUNT = "num_batches_tracked"  # a BatchNorm need not have it


class Swapped(TorchTrainer):
    """Has to show that the component ran, and its kernel if it names one."""

    def __init__(self, component: Component, case: Case, strategy: Strategy, device: str) -> None:
        self.component, self.ran = component, False
        self.raised: dict[str, str] = {}
        super().__init__(case, strategy, device)
        self.execution = replace(self.execution, owes_kernel=False)  # the component brings its own

    def train_step(self, batch: Batch) -> StepResult:
        is_compiled = "forward" in self.execution.signs and self.execution.shard[1] == 1
        with noting_refusals(self.raised) if self.component.kernel and not is_compiled else nullcontext():
            return super().train_step(batch)

    def returning(
        self, function: Callable[..., Any], what: str, ndim: int | None = None
    ) -> Callable[..., Tensor]:
        def run(*args: Any, **kwargs: Any) -> Tensor:
            self.ran, result = True, function(*args, **kwargs)
            if not isinstance(result, Tensor) or ndim not in (None, result.ndim):
                found = (
                    f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                )
                raise BadComponent(f"{self.component.name} has to return {what}, and returned {found}")
            return result

        return run

    def noted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            self.ran = True
            return function(*args, **kwargs)

        return run

    def _phases_of_kernels(self) -> tuple[Phase, ...]:
        return get_args(Phase) if self.component.kernel else super()._phases_of_kernels()

    def _evidence(self, watch: Watch) -> Iterator[Evidence]:
        yield from self._evidence_of_component(watch)
        yield from super()._evidence(watch)

    def _evidence_of_component(self, watch: Watch) -> Iterator[Evidence]:
        name, glob = self.component.name, self.component.kernel
        yield Evidence(self.ran, f"{name} ran" if self.ran else f"{name} did not run")
        if glob:
            events = {event.name for each in watch.events.values() for event in each}
            seen = ", ".join(sorted(event[:200] for event in events if fnmatch.fnmatchcase(event, glob)))
            yield Evidence(bool(seen), f"the profiler saw {seen or f'no {glob}'}")
            for kernel in fnmatch.filter(self.raised, glob):
                yield Evidence(
                    False, f"{kernel} raised, and the step went on without it: {self.raised[kernel]}"
                )
        self.ran = False


class WithLayer(Swapped):
    def set_state(self, state: State) -> None:
        super().set_state(replace(state, buffers={name: state.buffers[name] for name in self.buffers}))

    def _build_network(self) -> tuple[Network, dict[str, str]]:
        network, paths = build_network(self.case)
        for holder in [each for each in network.modules() if isinstance(each, Network)]:
            for index, layer in enumerate(holder.specs):
                if type(layer) is self.component.kind:
                    holder.layers[index] = self._module(layer, holder.layers[index], network, paths)
        for layer, prefix, module in named_layers(network):
            if type(layer) is self.component.kind and not self.component.is_function:
                paths |= self._paths(layer, prefix, module)
        counts = [name for name in paths if name.endswith(_COUNT)]
        own = [name for name in counts if self.component.kind is spec.BatchNorm]
        absent = [
            name for name in own if self.component.is_function or paths[name] not in network.state_dict()
        ]
        return network, {name: path for name, path in paths.items() if name not in absent}

    def _module(self, layer: Any, stock: nn.Module, network: Network, paths: dict[str, str]) -> nn.Module:
        module = stock
        if self.component.is_function:  # PyTorch's own module only holds its tensors
            roles = [role for role in array_names(layer) if role != _COUNT]
            where = {role: paths[f"{layer.name}.{role}"].rpartition(".") for role in roles}
            owners = {role: (network.get_submodule(path), key) for role, (path, _, key) in where.items()}
            owners |= {"weight": (stock, "weight")} if getattr(layer, "tied_to", None) else {}
            function = self.component.as_layer(layer, dict.fromkeys(owners))
            stock.forward = lambda x: function(x, **{role: getattr(*at) for role, at in owners.items()})
        else:
            module = self.component.bound(layer, 0, ("tied_to", "frozen"))()
            if not isinstance(module, nn.Module):
                raise BadComponent(
                    f"{self.component.name} has to give a torch.nn.Module, or take the input first, as x"
                )
        module.forward = self.returning(module.forward, "one tensor")
        return module.train(not getattr(layer, "frozen", False))

    def _paths(self, layer: Any, prefix: str, module: nn.Module) -> dict[str, str]:
        who, held, shapes = (
            self.component.name,
            module.state_dict(),
            layer.param_shapes() | layer.buffer_shapes(),
        )
        keys = {role: self.component.stored(role).key or role for role in array_names(layer)}
        for role, key in keys.items():
            if key not in held and role != _COUNT:
                raise self.component.missing_slot(role, held)
            if key in held and held[key].shape != (due := shapes[f"{layer.name}.{role}"]):
                raise BadComponent(f"{who} has a {key} of shape {tuple(held[key].shape)}, where {due} is due")
        for key in sorted(dict(module.named_parameters()).keys() - keys.values()):
            if module.get_parameter(key).requires_grad:
                raise BadComponent(f"{who} has a parameter {key}, which {type(layer).__name__} does not have")
        return {f"{layer.name}.{role}": f"{prefix}.{key}" for role, key in keys.items()}


class WithAttention(Swapped):
    def _build_network(self) -> tuple[Network, dict[str, str]]:
        network, paths = build_network(self.case)
        for layer, _, module in named_layers(network):
            if isinstance(layer, spec.Attention):
                names = self.component.bound(layer, 3, ("rotary_base",)).keywords
                module.attend.kernel = self.returning(partial(self._attend, names), "one tensor")  # type: ignore[union-attr]
        return network, paths

    def _attend(self, names: dict[str, Any], *qkv: Tensor, attn_mask: Tensor | None, is_causal: bool) -> Any:
        now = {"attn_mask": attn_mask, "mask": attn_mask, "is_causal": is_causal, "causal": is_causal}
        return self.component.make(*qkv, **{name: now.get(name, value) for name, value in names.items()})


class WithLoss(Swapped):
    def _build_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        loss = self.case.loss
        if not isinstance(loss, spec.CrossEntropy):
            return self.returning(self.component.bound(loss, 2), "the mean loss", 0)
        weights, ignored = weights_and_ignored(loss, self.device, weight_dtype(self.case))
        bound = self.component.bound(loss, 2, class_weights=weights, ignore_index=ignored)
        function = self.returning(bound, "the mean loss", 0)
        return lambda output, target: function(output.flatten(0, -2), target.flatten())


class WithCompiler(Swapped):
    def __init__(self, component: Component, case: Case, _: Strategy, device: str) -> None:
        def backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
            return self.noted(component.make(graph, inputs))

        def strategy(network: Network, case: Case) -> Execution:
            execution = compiled(backend, network, case)
            # A backend need not compile the backward pass.
            return replace(execution, signs={x: execution.signs[x] for x in ("forward", "update")})

        super().__init__(component, case, strategy, device)


TRAINERS: dict[Role, type[Swapped]] = {
    "layer": WithLayer,
    "attention": WithAttention,
    "loss": WithLoss,
    "compile": WithCompiler,
}
