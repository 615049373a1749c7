"""A trainer with a user's component in it. The model, the loss and the update each call theirs."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from conformance.spec import Case, State

from ..components import Component
from ..optimizers import require_swappable
from .backward import Pass, backward
from .device import configure
from .evidence import Evidence
from .scope import MARK
from .slots import read_storage
from .trainer import JaxTrainer, jitted_backward, jitted_update
from .update import update


class Swapped(JaxTrainer):
    def __init__(self, component: Component, case: Case, device: str) -> None:
        super().__init__(case, "jit", device)
        self.own = component
        if component.role == "optimizer":
            require_swappable(case)
            self.optimizer = component
        elif component.role != "compile":
            self.objective = replace(self.objective, component=component, on_cudnn=False)
        self.backward = partial(jitted_backward, self.objective)
        self.update = partial(jitted_update, self.case, self.plan, self.optimizer)
        if component.role == "compile":
            self.backward = component.make(partial(backward, self.objective))
            self.update = component.make(partial(update, self.case, self.plan, None))

    def _state_on(self, rank: int) -> State:
        storage = read_storage(self.case, self.state.opt_state, self.optimizer)
        return replace(super()._state_on(rank), storage=storage)

    def _examine(self, seen: Pass, of_backward: tuple[Any, ...], of_update: tuple[Any, ...]) -> Evidence:
        name, glob = self.own.name, self.own.kernel
        function, arguments = (self.update, of_update) if self.optimizer else (self.backward, of_backward)
        if self.own.role == "compile" and not glob:
            return Evidence(
                bool(seen.traced), f"{name} {'traced' if seen.traced else 'did not trace'} the step"
            )
        scopes = _scopes(function, arguments, "" if self.own.role == "compile" else MARK)
        if not scopes:
            return Evidence(False, f"the compiled program has no operation of {name}")
        evidence = Evidence(True, f"the compiled program has operations of {name}")
        if glob:
            words = {
                word for scope in scopes for word in re.findall(r"[\w$.]+", scope.partition("/cond/")[0])
            }
            found = ", ".join(sorted(fnmatch.filter(words, glob)))
            evidence &= Evidence(bool(found), f"outside any branch it runs {found or f'no {glob}'}")
        kept = [storage for held in self.get_state().storage.values() for storage in held.values()]
        doubt = self.own.doubt_of_storage(self.case, kept)
        return evidence & Evidence(False, doubt) if doubt else evidence


def _scopes(function: Callable[..., Any], arguments: tuple[Any, ...], within: str) -> set[str]:
    """The name of each operation from `within` on, once the compiler has dropped what has no effect."""
    configure(jax_compilation_cache_include_metadata_in_key=True)  # or a cached twin lends its names
    program = jax.jit(function).lower(*arguments).compile().as_text() or ""
    return {
        name[name.index(within) :] for name in re.findall(r'op_name="([^"]*)"', program) if within in name
    }
