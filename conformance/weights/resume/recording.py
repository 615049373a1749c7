"""Runs a training once, up to some steps past a checkpoint's place, and takes down its history."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks.resumable import Checkpoint, Resumable
from conformance.tensors.arrays import loaded
from conformance.weights.resume.histories import History
from conformance.weights.resume.run_state import (
    RunState,
    fingerprint_batches,
    fingerprint_output,
    fingerprint_run,
)
from conformance.weights.resume.ties import Layout, layout_of


class _Enough(BaseException):
    """Leaves a training that was to take no step."""


class Recording:
    """The `Witness` of one training. After an exception, `stage` says how far it had come."""

    def __init__(self, loop: Resumable, run: Any, checkpoint: Checkpoint, steps: int) -> None:
        self.loop, self.run, self.checkpoint, self.steps = loop, run, checkpoint, steps
        self.done, self.stage, self.saves = 0, "start", False
        self.built: RunState = {}
        self.before_save: RunState = {}
        self.altered: RunState = {}
        self.at_checkpoint: RunState = {}
        self.later: dict[int, RunState] = {}
        self.layouts: list[Layout] = []
        self.drawn_in_vain: set[str] = set()
        self.watching = ExitStack()

    def train(self, *, saves: bool) -> History:
        self.saves = saves
        return self._history(None)

    def resume(self, built: RunState) -> History:
        """`built` stands in for a trainer's state before the load, when it has no optimizer yet."""
        self.done, self.stage = self.checkpoint.step, "load"
        self.built = built if self.loop.is_trainer else self._look()
        return self._history(self.checkpoint)

    def _history(self, start: Checkpoint | None) -> History:
        try:
            with self.watching:
                self.loop.train(self.run, start, self)
            self._note_layout()
        except _Enough:
            pass
        finally:
            self.run = None  # a device may not have room for two runs and their optimizers' state
        return History(
            self.built,
            self.at_checkpoint,
            self.later,
            self.before_save,
            self.altered,
            tuple(self.layouts),
            self.drawn_in_vain,
        )

    def may_save(self, step: int, save: Callable[[Path], object]) -> None:
        if self.stage != "start":
            return
        if step == 0:
            self.built = self._look()
        if step == self.checkpoint.step:
            self.stage, self.before_save = "save", self._look() if step else self.built
            if self.saves:
                save(self.checkpoint.path)
                before, after = self.before_save, self._look()
                self.altered = {
                    x: each for x, each in (before | after).items() if before.get(x) != after.get(x)
                }
            self.stage = "saved"

    def begins(self) -> None:
        if self.stage == "start" and self.done > self.checkpoint.step:
            raise InputError(f"the trainer came to no place to save after step {self.checkpoint.step}")
        if self.stage not in ("saved", "load"):
            return
        self.stage, self.at_checkpoint = "steps", self._look()
        if not self.steps:
            raise _Enough
        self._note_layout()
        if loaded("torch"):
            self.drawn_in_vain = self.watching.enter_context(frameworks.torch.generators.watching_loaders())

    def ends(self, output: object, batches: object = None) -> bool:
        self.done += 1
        if self.stage == "steps":
            self.later[self.done] = fingerprint_batches(batches) | fingerprint_output(output) | self._look()
        return len(self.later) < self.steps or self.stage != "steps"

    def _note_layout(self) -> None:
        self.layouts.append(layout_of(self.loop.view(self.run)))

    def _look(self) -> RunState:
        return fingerprint_run(self.loop.view(self.run))
