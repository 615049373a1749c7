"""Builds a PyTorch user's run as often as a check needs it, and leaves their own objects as they were."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import cycle, islice
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from packaging.version import Version

from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.batches import rebuilt
from conformance.frameworks.history import History, Witness
from conformance.frameworks.loop import Loop, loss_in
from conformance.frameworks.room import free_bytes
from conformance.frameworks.running import Lent, Runner
from conformance.frameworks.torch import devices, float64, memory, ranks, trials
from conformance.frameworks.torch.operations import unwatched
from conformance.frameworks.torch.parts import Parts, parts_of
from conformance.frameworks.torch.real_steps import RealSteps
from conformance.frameworks.torch.watcher import OLDEST_TORCH
from conformance.frameworks.trial import CannotRun, Outcome, Path, Trial

T = TypeVar("T")

_LARGE = 1 << 22  # elements; a run with more is collected before the next is built
_MOST_STEPS = 10  # for an optimizer that sits most steps out
_MOST_SKIPS = 24  # steps that a loss scaler may skip while it finds its scale


class TorchRunner(Runner):
    compiler = "torch.compile"

    def __init__(self, loop: Loop, lent: Lent) -> None:
        if Version(torch.__version__).release < Version(OLDEST_TORCH).release:
            raise InputError(f"verify_step needs PyTorch {OLDEST_TORCH} or newer, not {torch.__version__}")
        super().__init__(loop, lent)
        self.rank_count, self.is_first_rank = ranks.count(), ranks.is_first()
        self._context = trials.Context()
        self._start: dict[str, float] = {}
        self._was_wide = self._was_compiled = False

    def gathered(self, value: T) -> list[T]:
        return ranks.gathered(value)

    def meet(self, run: object, twin: object, shared: set[int]) -> None:
        parts = parts_of(run)
        self.params, self.modules = parts.described(), list(parts.modules)
        self.surrogates = parts.surrogates()
        ours, theirs = (map(id, (*x.params.values(), *x.buffers().values())) for x in (parts, parts_of(twin)))
        self._devices = {param.device for param in parts.params.values()}
        self._seeds = random_state.get_states() | self.lent.seeds  # `build` may have imported a device
        self._context.shared = shared | set(ours).intersection(theirs)
        self.room = self._context.room = min(ranks.gathered(self._free_bytes())) // 8
        for name in ranks.differing(parts.params):
            raise InputError(f"the ranks start from other values of {name}; only data parallelism is checked")

    def declare(self, surrogates: Sequence[str], scale: float) -> None:
        self._context.declared, self._context.scale = surrogates, scale

    def back_off(self) -> None:
        self._context.backoff *= 16

    def run(self, trial: Trial) -> Outcome:
        if trial.shift is None or trial.shift.size >= 0:
            self._context.held = {}
        with self._fresh(wide=trial.wide) as (run, parts):
            try:
                outcome = trials.take(trial, parts, partial(self._steps, run, trial), self._context)
            except Exception as error:
                if trial.compiled:  # as the user runs it
                    raise
                raise CannotRun(str(error).strip().partition("\n")[0] or type(error).__name__) from error
        returned = ranks.gathered(outcome.returned)
        outcome.returned = None if None in returned else ranks.mean(outcome.returned or 0.0)
        self._was_compiled |= outcome.is_compiled
        if outcome.is_compiled and not hasattr(torch.compiler, "set_stance"):
            raise InputError(
                "only from PyTorch 2.6 on can a compiled step be run eagerly; check it uncompiled"
            )
        return outcome

    def train(
        self, witness: Witness, steps: int, norm: float | None = None, *, plain: bool = False
    ) -> History:
        with self._fresh(wide=False) as (run, parts):
            watcher = RealSteps(run, parts, witness, self._context.scale, norm, plain=plain)
            history = watcher.history

            def report(loss: object) -> bool:
                number = _number(loss)
                watcher.end_step(None if number is None else ranks.mean(number))
                taken = len({each.step for each in history.of("update")})
                skipped = min(len(history.losses) - taken, _MOST_SKIPS) if history.is_scaled else 0
                is_awaited = steps > 1 and taken and watcher.idle()  # as a GAN's generator may be
                return len(history.losses) - skipped < (_MOST_STEPS if is_awaited else steps)

            with watcher.watching():
                self.loop.train(run, (_copy(batch, {}) for batch in cycle(self.loop.batches)), report)
            return watcher.finish()

    def close(self) -> None:
        if self._was_wide:
            float64.forget_cached_tensors(self._caches)
        if self._was_compiled:  # what was compiled here draws its random numbers as eager code does
            torch.compiler.reset()

    @cached_property
    def _caches(self) -> list[Any]:
        return float64.function_caches()

    def _steps(self, run: object, trial: Trial, announce: Callable[[int], None]) -> float | None:
        losses: list[float | None] = []

        def report(loss: object) -> bool:
            losses.append(_number(loss))
            if goes_on := len(losses) <= trial.after:
                announce(len(losses) + 1)
            return goes_on

        announce(1)
        batches = islice(cycle(self.loop.batches), trial.batch, trial.batch + trial.after + 1)
        self.loop.train(run, (_copy(each, trial.edits) for each in cycle(batches)), report)
        return losses[-1] if losses else None

    @contextmanager
    def _fresh(self, *, wide: bool) -> Iterator[tuple[Any, Parts]]:
        if self._was_wide and not wide:
            float64.forget_cached_tensors(self._caches)
        self._was_wide = wide
        if self.size > _LARGE:
            gc.collect()
        with self.lent.sparing():
            random_state.set_states(self._seeds)
            parts = parts_of(run := self.loop.build())
            start = {name: _glimpse(param) for name, param in parts.params.items()}
            self._start = self._start or start
            for name in (name for name in self._start if str(start.get(name)) != str(self._start[name])):
                raise InputError(f"build() gives another {name} each time; seed the generator that it uses")
            yield run, parts

    def _free_bytes(self) -> int:
        return min([free_bytes() // ranks.count(), *devices.free_bytes(self._devices)])


def _glimpse(param: torch.Tensor) -> float:
    values = ranks.local(param.detach()).reshape(-1)[:256]
    return float(devices.widened(values).abs().sum()) if values.is_floating_point() else 0.0


def _copy(batch: object, edits: Mapping[Path, Any]) -> object:
    """A step may write into its batch."""

    def copied(path: Path, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if path in edits:
                return memory.from_numpy(edits[path], value.dtype, edits[path].shape).to(value.device)
            return value.detach().clone().requires_grad_(value.requires_grad)
        if isinstance(value, list | tuple):
            return type(value)(edits[path]) if path in edits else value[:]
        return edits.get(path, value).copy() if isinstance(value, np.ndarray) else value

    with unwatched():
        return rebuilt(batch, copied)


def _number(returned: Any) -> float | None:
    loss = loss_in(returned)
    if isinstance(loss, torch.Tensor | np.ndarray):
        with unwatched():
            return float(loss.item()) if math.prod(loss.shape) == 1 else None
    return float(loss) if isinstance(loss, Real) else None
