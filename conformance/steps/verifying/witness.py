"""Keeps what real training shows. Each update's weights and gradients go to disk, as a recording's do."""

import math
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from conformance.frameworks.history import History, Update
from conformance.frameworks.param_groups import ParamGroup
from conformance.spec.precision import UNIT_ROUNDOFF
from conformance.steps.recording.settings import stated
from conformance.steps.verifying.handover import Handover, handover_of
from conformance.tensors.digests import digest
from conformance.tensors.formats.safetensors_file import open_tensors, write_tensors
from conformance.tensors.tensor import Array, LazyTensor, Tensors
from conformance.tensors.values import equal

_HEAD = 1 << 12


class Taken(NamedTuple):
    """One update."""

    step: int
    read: tuple[ParamGroup, ...] | None  # from the optimizer
    stated: tuple[ParamGroup, ...] | None
    grads: Tensors
    before: Tensors
    after: Tensors


class Stretch(NamedTuple):
    """Updates by one optimizer, between which nothing else touched its weights."""

    optimizer: str
    slots: Tensors
    updates: list[Taken]


@dataclass
class Training:
    history: History = field(default_factory=History)
    handovers: list[Handover] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    graded: set[str] = field(default_factory=set)  # parameters that an optimizer got a gradient of
    touched: dict[str, str] = field(default_factory=dict)  # outside an update: "clamped", "undone" or ""
    moved: set[str] = field(default_factory=set)  # of the others: changed at all
    following: set[str] = field(default_factory=set)  # of those: only ever towards a tensor of their shape
    wrapped: set[str] = field(default_factory=set)  # changed by an optimizer around the one that was replayed
    statistics: set[str] = field(default_factory=set)  # buffers that changed


class Witness:
    def __init__(self, settings: Mapping[str, Any], folder: Path | None, tick: Callable[[], None]) -> None:
        """Without a folder it follows only the gradients."""
        self._settings, self._folder, self._tick = settings, folder, tick
        self._training = Training()
        self._known: Tensors = {}  # each optimized parameter, as its optimizer last left it
        self._open: tuple[Stretch, Taken] | None = None
        self._heads: dict[str, Array] = {}
        self._strays: set[str] = set()

    def finish(self, history: History) -> Training:
        training = self._training
        training.history = history
        if self._folder:
            others = {name: x for name, x in self._last.items() if name not in self._known}
            training.moved = {name for name, x in others.items() if digest(x).key != self._digests[name]}
            training.following = training.moved - self._strays
        return training

    def between_steps(self, step: int, params: Tensors, buffers: Tensors) -> None:
        self._tick()
        if not self._folder:
            return
        self._last, heads = params, {name: _head(x) for name, x in params.items()}
        statistics = {name: _head(x).tobytes() for name, x in buffers.items()}
        if not step:
            self._digests = {name: digest(x).key for name, x in params.items()}
            self._statistics = statistics
        self._training.statistics |= {x for x in self._statistics if statistics.get(x) != self._statistics[x]}
        self._note_touched({name: params[name] for name in self._known})
        for name in self._heads.keys() - self._known.keys():
            leaders = (x for x in self._known if params[x].shape == params[name].shape)
            goals = (each[leader] for leader in leaders for each in (heads, self._heads))
            was, now, unit = self._heads[name], heads[name], UNIT_ROUNDOFF.get(params[name].dtype.name, 0)
            if (was != now).any() and not any(_is_between(was, now, goal, unit) for goal in goals):
                self._strays.add(name)
        self._heads = heads

    def before_update(self, update: Update) -> None:
        self._tick()
        training, said = self._training, stated(self._settings, self._names(update), update.step - 1)
        if self._open or (training.handovers and not self._folder and self._is_nested(update)):
            training.handovers.pop()  # that was a wrapper's
        training.handovers.append(handover_of(update, said.clip))
        training.graded |= update.handed.keys()
        if not self._folder:
            return
        self._note_touched(update.weights)
        self._known |= self._stored({x: w for x, w in update.weights.items() if x not in self._known})
        before = {name: self._known[name] for name in update.weights}
        own = (each for each in reversed(training.stretches) if each.optimizer == update.optimizer)
        if not (stretch := next(own, None)) or stretch.updates[-1].after != before:
            stretch = Stretch(update.optimizer, self._stored(update.slots), [])
        self._open = (
            stretch,
            Taken(update.step, update.groups, said.groups, self._stored(update.handed), before, {}),
        )

    def after_update(self, weights: Tensors, *, is_wrapper: bool) -> None:
        if is_wrapper or not self._open:
            changed = {
                x: w for x, w in weights.items() if not (x in self._known and equal(self._known[x], w))
            }
            self._training.wrapped |= changed.keys() & self._known.keys()
            self._known |= self._stored(changed) if self._folder else {}
            return
        (stretch, taken), self._open = self._open, None
        taken.after.update(self._stored(weights))
        self._known |= taken.after
        self._training.stretches += [] if stretch.updates else [stretch]
        stretch.updates.append(taken)

    def _names(self, update: Update) -> list[str]:
        return list(self._heads) or list({**update.raw, **update.weights})

    def _is_nested(self, update: Update) -> bool:
        last = self._training.handovers[-1]
        return last.step == update.step and last.params >= update.handed.keys()

    def _note_touched(self, live: Tensors) -> None:
        touched = {
            name: x for name, x in live.items() if name in self._known and not equal(self._known[name], x)
        }
        for name, now in touched.items():
            was, values = self._known[name].load(), now.load()
            is_undone = np.array_equal(_head(now), self._heads[name])
            kind = "undone" if is_undone else "clamped" if _is_clamp(was, values) else ""
            self._training.touched[name] = kind and self._training.touched.get(name, kind)
        self._known |= self._stored(touched)

    def _stored(self, tensors: Tensors) -> Tensors:
        if not (tensors and self._folder):
            return {}
        write_tensors(path := self._folder / f"{uuid.uuid4().hex}.safetensors", tensors, {})
        return open_tensors(path)[0]


def _head(tensor: LazyTensor) -> Array:
    return tensor.read(0, min(tensor.size, _HEAD)).astype(np.float64)


def _is_between(start: Array, now: Array, goal: Array, unit: float) -> bool:
    slack = 4 * unit * np.abs(now)
    return bool(((np.minimum(start, goal) - slack <= now) & (now <= np.maximum(start, goal) + slack)).all())


def _is_clamp(was: Array, now: Array) -> bool:
    """A single number that changed could be anything, and is most often a clamped temperature."""
    return bool(np.array_equal(np.clip(was, now.min(), now.max()), now)) and math.isfinite(float(now.max()))
