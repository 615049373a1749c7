"""`swap`. As with the adapter itself, PyTorch loads only in the worker."""

from collections.abc import Callable, Mapping
from typing import Any

from conformance.adapter import Adapter, Trainer
from conformance.spec import Case

from ..components import Component, Kind, Role, Stored, swapped_in

_AROUND_A_LAYER = ("eager", "checkpointed", "compiled", "ddp", "fsdp")
_MODES: dict[Role, tuple[str, ...]] = {
    "optimizer": ("eager", "ddp"),
    "loss": _AROUND_A_LAYER,
    "attention": _AROUND_A_LAYER,
    "layer": _AROUND_A_LAYER,
    "compile": ("own_compiler",),
}


def swap(
    kind: Kind,
    component: Callable[..., Any],
    *,
    name: str = "",
    state: Mapping[str, Stored | str] | None = None,
    kernel: str = "",
) -> Adapter:
    """The adapter with your own optimizer, layer, loss or compiler in place of PyTorch's.

    Args:
        kind: What it stands for: a class of `conformance.spec`, such as `spec.AdamW`, or "compile".
        component: A function or class. It is given the settings that it names, and no case with others.
        name: For the results. By default it is the component's own.
        state: For each slot or tensor that it keeps in its own way, its name for it or a `Stored`.
        kernel: A glob of an operator or kernel that the profiler has to see in every step.
    """
    from . import ADAPTER

    return swapped_in(ADAPTER, _build, _MODES, kind, component, name, state, kernel)


def _build(component: Component, case: Case, mode: str, device: str) -> Trainer:
    from . import swapped
    from .group import join
    from .modes import MODES
    from .swapped_optimizer import WithOptimizer

    trainer: type[swapped.Swapped] = {
        "optimizer": WithOptimizer,
        "loss": swapped.WithLoss,
        "attention": swapped.WithAttention,
        "layer": swapped.WithLayer,
        "compile": swapped.WithCompiler,
    }[component.role]
    own_device = join(device) if mode in ("ddp", "fsdp") else device
    return trainer(component, case, MODES.get(mode, MODES["eager"]), own_device)
