"""A trainer with a user's component in it. The model, the loss and the update each call theirs."""

import fnmatch
import re
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from conformance.spec import Case, State

from ..components import Component
from .backward import Pass, backward
from .evidence import Evidence
from .model import MARK
from .slots import read_storage
from .trainer import JaxTrainer, jitted_backward, jitted_update
from .update import update


class Swapped(JaxTrainer):
    def __init__(self, component: Component, case: Case, device: str) -> None:
        super().__init__(case, "jit", device)
        self.own = component
        if component.role == "optimizer":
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
        program = jax.jit(function).trace(*arguments)
        if self.own.role != "compile" and MARK not in program.lower().as_text(debug_info=True):
            return Evidence(False, f"the program has no operation of {name}")
        evidence = Evidence(True, f"the program has operations of {name}")
        if glob:
            words = set(re.findall(r"[\w$.]+", str(program.jaxpr)))
            found = ", ".join(sorted(fnmatch.filter(words, glob)))
            evidence &= Evidence(bool(found), f"its jaxpr has {found or f'no {glob}'}")
        kept = [storage for held in self.get_state().storage.values() for storage in held.values()]
        doubt = self.own.doubt_of_storage(self.case, kept)
        return evidence & Evidence(False, doubt) if doubt else evidence
