"""Reads and watches a MegEngine module and its optimizer."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from megengine import amp
from megengine.autodiff import GradManager
from megengine.module import Dropout, Module

from conformance.frameworks.trees import Leaf
from conformance.frameworks.watcher import Activation, ModuleWatcher, slots_of
from conformance.tensors.tensor import Tensors


def children(module: Module) -> Iterator[Leaf]:
    # By name, as state_dict() flattens the parameters of normalisation layers into plain tensors.
    buffers = dict(module.named_buffers())
    for name, value in module.state_dict(keep_var=True).items():
        yield Leaf(name, value, "buffer" if name in buffers else None)


class MegEngineWatcher(ModuleWatcher):
    """MegEngine has no hooks for this, so two methods are wrapped."""

    def attach(self, stack: ExitStack, *, activations: bool) -> None:
        self.capturing = activations
        self._wrap_backward(stack)
        if self.optimizer is not None:
            self._wrap_step(stack)
        for name, module in self.model.named_modules() if activations else ():
            if name:
                stack.callback(module.register_forward_hook(partial(self._computed, name)).remove)

    def slots(self, params: Collection[str]) -> Tensors:
        slots = slots_of(self.params, getattr(self.optimizer, "_state", {}))
        if type(self.optimizer).__name__ == "Adagrad":
            return {name.replace("/square_avg", "/sum"): slot for name, slot in slots.items()}
        return slots

    def live_dropout(self) -> Iterable[str]:
        modules = self.model.named_modules()
        return [name for name, m in modules if isinstance(m, Dropout) and m.training and m.drop_prob]

    def _wrap_backward(self, stack: ExitStack) -> None:
        original = GradManager.backward

        def backward(*arguments: Any, **options: Any) -> None:
            original(*arguments, **options)
            for name in self.params:
                self.keep_gradient(name)
            if amp.enabled:
                self.seen.precision = "fp16-autocast"

        GradManager.backward = backward
        stack.callback(setattr, GradManager, "backward", original)

    def _wrap_step(self, stack: ExitStack) -> None:
        original = self.optimizer.step

        def step() -> Any:
            self.seen.updates += 1
            self.before_update()
            return original()

        own = vars(self.optimizer)
        stack.callback(partial(own.update, step=original) if "step" in own else partial(own.pop, "step"))
        own["step"] = step

    def _computed(self, name: str, module: Module, _: object, output: object) -> None:
        self.keep_output(Activation(name, type(module).__name__), output)
