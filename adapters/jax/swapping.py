"""`swap`. As with the adapter itself, JAX loads only in the worker."""

from collections.abc import Callable, Mapping
from typing import Any, get_args

from conformance.adapter import Adapter, Trainer
from conformance.spec import Case

from ..components import Component, Kind, Role, Stored, swapped_in

_MODES: dict[Role, tuple[str, ...]] = dict.fromkeys(get_args(Role), ("jit",)) | {"compile": ("own_compiler",)}


def swap(
    kind: Kind,
    component: Callable[..., Any],
    *,
    name: str = "",
    state: Mapping[str, Stored | str] | None = None,
    kernel: str = "",
) -> Adapter:
    """The adapter with your own optimizer, layer, loss or compiler in place of JAX's.

    Args:
        kind: What it stands for: a class of `conformance.spec`, such as `spec.AdamW`, or "compile".
        component: A function or class. It is given the settings that it names, and no case with others.
        name: For the results. By default it is the component's own.
        state: For each slot or tensor that it keeps in its own way, its name for it or a `Stored`.
        kernel: A glob of a primitive or a jitted function that the step's jaxpr has to name.
    """
    from . import ADAPTER

    return swapped_in(ADAPTER, _build, _MODES, kind, component, name, state, kernel)


def _build(component: Component, case: Case, mode: str, device: str) -> Trainer:
    from .swapped import Swapped

    return Swapped(component, case, device)
