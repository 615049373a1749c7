"""Judges a resumed run's history against that of the run that never stopped."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from conformance.results.check import CheckResult
from conformance.results.finding import LIMIT, Finding, Status, TensorState, grouped
from conformance.results.text import some
from conformance.weights.resume.run_state import POSITION, RANDOM, RunState, ValueFingerprint
from conformance.weights.resume.ties import Layout

NEARLY_RIGHT = "a step then brings it close"
MAKE_IT_REPEAT = "make the step deterministic, as with torch.use_deterministic_algorithms(True)"


@dataclass(frozen=True)
class History:
    built: RunState
    at_checkpoint: RunState  # after the save or the load, as the next step begins
    later: dict[int, RunState]  # after each further step, counted from 1
    before_save: RunState = field(default_factory=dict)
    altered: RunState = field(default_factory=dict)  # what the save itself changed
    layouts: tuple[Layout, ...] = ()  # at the checkpoint, and after the last step
    drawn_in_vain: set[str] = field(default_factory=set)  # generators whose every draw was thrown away

    def of(self, name: str) -> list[ValueFingerprint | None]:
        """From the checkpoint on."""
        return [state.get(name) for state in (self.at_checkpoint, *self.later.values())]

    def moves(self, name: str) -> bool:
        return len(set(self.of(name))) > 1

    @property
    def last(self) -> RunState:
        return [self.at_checkpoint, *self.later.values()][-1]

    def without(self, names: set[str]) -> "History":
        def rest(state: RunState) -> RunState:
            return {name: value for name, value in state.items() if name not in names}

        later = {step: rest(state) for step, state in self.later.items()}
        return replace(self, built=rest(self.built), at_checkpoint=rest(self.at_checkpoint), later=later)


@dataclass(frozen=True)
class Controls:
    """Further runs, which tell why two histories differ."""

    rebuilt: RunState  # from the first run's seeds
    repeated: History  # the resume once more, from the same seeds
    reloaded: History | None  # a resume into a run that had trained on


def differs(original: History, resumed: History) -> bool:
    idle = _idle(original, resumed)
    return any(original.of(name) != resumed.of(name) for name in _values(original, resumed).keys() - idle)


def compare_histories(
    original: History,
    resumed: History,
    controls: Controls | None,
    unseen: list[str],
    untested: str,
    is_explained: bool,
) -> CheckResult:
    """`controls` may be left out if the two do not differ. `untested` says why agreement is no pass.

    `is_explained` says that a cause of any divergence is known already.
    """
    idle = _idle(original, resumed)
    clocks = _clocks(original, resumed, controls) if controls else []
    left_out = {*idle, *clocks}
    memos = [
        name for name, value in _values(original, resumed).items() if name in idle and value.part != RANDOM
    ]
    original, resumed = original.without(left_out), resumed.without(left_out)
    repeats = controls is None or controls.repeated.without(left_out).later == resumed.later
    repeats_batches = controls is None or controls.repeated.of("batches") == resumed.of("batches")
    overwritten = {name for name in _values(original, resumed) if is_overwritten(name, original, resumed)}
    if controls and controls.reloaded:
        overwritten -= _read_first(overwritten, original, resumed, controls.reloaded)
    rows = list(_rows(original, resumed, overwritten))
    is_explained |= any(row.group == POSITION and not row.ok for row in rows)
    if repeats and not is_explained and {row.state for row in rows if not row.ok} == {"diverged"}:
        rows = list(_rows(original, resumed, set()))  # then a step read them first
    near = nearly_overwritten({x.tensor for x in rows if x.state == "lost"}, original, resumed)
    rows = [_as_near(x, repeats=repeats) if x.state == "lost" and x.tensor in near else x for x in rows]
    status, causes = _verdict(rows, repeats, repeats_batches, untested)
    notes = {
        "cannot see inside": unseen,
        "left out, as they differ in every run, like a clock:": clocks,
        "left out, as only save or load sets them:": memos,
    }
    return CheckResult(
        check="resume",
        status=status,
        diagnosis=tuple(causes),
        notes=tuple(f"{why} {some(names, 8)}" for why, names in notes.items() if names),
        rows=tuple(rows),
    )


def records_of_saves(history: History) -> set[str]:
    """What the save changed and no step does, such as a count of checkpoints or the last one's path."""

    def is_record(name: str, value: ValueFingerprint) -> bool:
        before = history.before_save.get(name)
        is_still = before == history.built.get(name) and not history.moves(name)
        is_small = value.source is not None or bool(value.shown)
        is_note = is_small and not value.can_train
        return is_still and (is_note or before is None) and not steers_training(name, value)

    return {name for name, value in history.altered.items() if is_record(name, value)}


def steers_training(name: str, value: ValueFingerprint) -> bool:
    """Even if no step so far has shown it."""
    is_mode = value.part == "attributes" and name.rpartition(".")[2] == "training"
    return is_mode or value.part in ("optimizer", "scheduler", "scaler", RANDOM)


def _values(*histories: History) -> RunState:
    """Every name, with one of its values: an array, if it ever is one."""
    states = [state for each in histories for state in (each.at_checkpoint, *each.later.values())]
    pairs = [pair for state in states for pair in state.items()]
    return dict(pairs) | {name: value for name, value in pairs if value.source is None}


def _idle(original: History, resumed: History) -> set[str]:
    """What need not be saved, whatever the load made of it."""

    records = records_of_saves(original)

    def is_idle(name: str, value: ValueFingerprint) -> bool:
        (saved, *wanted), (loaded, *got) = original.of(name), resumed.of(name)
        is_still = set(wanted) == {saved}
        if value.part == RANDOM:  # the steps never use it, or seed it themselves
            return saved != loaded and (is_still or wanted == got or name in original.drawn_in_vain)
        if name in records:
            return True
        # A memo, such as `start_epoch` or a library's `name_or_path`. A user's memo starts blank.
        is_blank = not (saved and saved.fingerprint)
        is_memo = value.source == "library" or ((value.source == "user" or value.is_attribute) and is_blank)
        is_as_built = original.built.get(name) == resumed.built.get(name) == saved
        return is_memo and is_as_built and is_still and [saved, *wanted] != [loaded, *got]

    return {name for name, value in _values(original, resumed).items() if is_idle(name, value)}


def _clocks(original: History, resumed: History, controls: Controls) -> list[str]:
    """Timings, run ids and the like. Lost state differs too, but in the same way each time."""

    def never_repeats(name: str) -> bool:
        builds_differ = original.built.get(name) != controls.rebuilt.get(name)
        is_stamp = builds_differ and original.of(name) != resumed.of(name)
        return is_stamp or resumed.of(name) != controls.repeated.of(name)

    values = _values(original, resumed)
    trained = {name for name, value in values.items() if value.source is None or name == "output"}
    clocks = {name for name in values.keys() - trained if never_repeats(name)}
    # A resumed run's list of timings is shorter. The entries that it lacks go with those that it has.
    present = _values(resumed).keys()
    lists = set(map(_any_entry, clocks)) - set(map(_any_entry, present - clocks))
    clocks |= {name for name in values.keys() - trained - present if _any_entry(name) in lists}
    return [name for name in values if name in clocks]


def _any_entry(name: str) -> str:
    return re.sub(r"\.\d+\b", ".*", name)


def is_overwritten(name: str, original: History, resumed: History) -> bool:
    """It was not restored, and the first step that touched it made it right."""
    right = _first_right(name, original, resumed)
    return bool(right) and len(set(resumed.of(name)[:right])) == 1


def nearly_overwritten(names: Iterable[str], original: History, resumed: History) -> set[str]:
    """Where a step does not repeat, what it overwrites comes right only up to rounding.

    Lost state stays as far off as a step moves it. Most of a part decides, as rounding alone steers some.
    """
    values, parts = _values(original, resumed), defaultdict(list)
    for name in names:
        if name in values and not steers_training(name, values[name]):
            parts[values[name].part].append(name)
    near = [
        part
        for part in parts.values()
        if 2 * sum(_comes_close(x, original, resumed) for x in part) > len(part)
    ]
    return {name for part in near for name in part if values[name].head is not None}


def _comes_close(name: str, original: History, resumed: History) -> bool:
    wanted, got = original.of(name), resumed.of(name)
    touched = next((index for index, each in enumerate(got) if each != got[0]), 0)
    scales = (_apart(wanted[0], got[0]), _apart(wanted[touched], wanted[touched - 1]))
    scale = max(filter(math.isfinite, scales), default=0.0)
    return bool(touched) and wanted[0] != got[0] and LIMIT * _apart(wanted[touched], got[touched]) <= scale


def _apart(one: ValueFingerprint | None, other: ValueFingerprint | None) -> float:
    if not (one and other) or one.head is None or other.head is None or one.head.shape != other.head.shape:
        return math.inf
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(one.head - other.head))


def _as_near(row: Finding, *, repeats: bool) -> Finding:
    return structs.replace(row, cause=NEARLY_RIGHT, state="lost" if repeats else "diverged")


def _first_right(name: str, original: History, resumed: History) -> int:
    """The number of steps after which the value is first right; 0 also if it never is."""
    pairs = zip(original.of(name), resumed.of(name), strict=True)
    return next((index for index, (wanted, got) in enumerate(pairs) if wanted == got), 0)


def _read_first(names: set[str], original: History, resumed: History, reloaded: History) -> set[str]:
    """Those that came right by luck, as the best loss so far does while the loss falls.

    What a step overwrites comes right from any earlier value, also from the one that a used run holds.
    """
    arrays = [name for name, value in _values(original).items() if value.can_train and name not in names]
    is_faithful = all(original.of(name) == reloaded.of(name) for name in arrays)

    def was_read(name: str) -> bool:
        right, got = _first_right(name, original, resumed), reloaded.of(name)
        return got[right] != original.of(name)[right] and (is_faithful or got[right] == got[0])

    return set(filter(was_read, names))


def _rows(original: History, resumed: History, overwritten: set[str]) -> Iterator[Finding]:
    for name in original.at_checkpoint | resumed.at_checkpoint:
        saved, loaded = original.at_checkpoint.get(name), resumed.at_checkpoint.get(name)
        if saved is None and name in overwritten:  # a placeholder; what replaced it has its own rows or note
            continue
        as_built = loaded == resumed.built.get(name)
        state: TensorState = "lost" if saved != loaded else "no evidence" if as_built else "restored"
        state = "overwritten" if name in overwritten else state
        cause = "left as built" if state == "lost" and as_built and loaded else ""
        yield _row(name, saved, loaded, state, cause)
    waits = {name: _first_right(name, original, resumed) for name in overwritten}
    for index, (number, wanted) in enumerate(original.later.items(), 1):
        got = resumed.later[number]
        for name, value in (wanted | got).items():
            state = "same" if wanted.get(name) == got.get(name) else "diverged"
            is_unused = value.part == RANDOM and not _draws_differ(name, original, resumed)
            if index >= waits.get(name, 0) and not is_unused:
                yield _row(name, wanted.get(name), got.get(name), state, step=number)


def _draws_differ(generator: str, original: History, resumed: History) -> bool:
    wanted, got = original.of(generator)[1:], resumed.of(generator)[1:]
    return len(set(wanted)) > 1 and wanted != got


def _row(
    name: str,
    wanted: ValueFingerprint | None,
    got: ValueFingerprint | None,
    state: TensorState,
    cause: str = "",
    step: int | None = None,
) -> Finding:
    message = ""
    if wanted is None or got is None:
        message = "only in the resumed run" if wanted is None else "absent from the resumed run"
    elif wanted.has_nan:
        state = "non-finite"
    elif wanted != got and wanted.shown:
        message = f"{got.shown}, should be {wanted.shown}"
    return Finding(
        stage="load" if step is None else "step",
        tensor=name,
        ok=state in ("restored", "no evidence", "overwritten", "same"),
        state=state,
        group=next(value.part for value in (wanted, got) if value),
        cause=cause,
        message=message,
        step=step,
    )


def _verdict(
    rows: list[Finding], repeats: bool, repeats_batches: bool, untested: str
) -> tuple[Status, list[str]]:
    lost = grouped(row for row in rows if row.state == "lost")
    causes = [f"lost {part}: {some(row.tensor for row in each)}" for part, each in lost.items()]
    if (astray := [row.step for row in rows if row.group == POSITION and not row.ok]) and repeats_batches:
        causes.insert(0, f"lost {POSITION}: step {astray[0]} gets other batches than if the run had gone on")
    if causes:
        return "fail", causes
    if broken := dict.fromkeys(row.tensor for row in rows if row.state == "non-finite"):
        return "fail", [f"NaN in the run that never stopped: {some(broken)}"]
    if diverged := [row for row in rows if row.state == "diverged"]:
        seen = f"all that can be seen was restored, but step {diverged[0].step} differs"
        if near := [row.tensor for row in diverged if row.cause == NEARLY_RIGHT]:
            seen = f"{some(near)} was not restored, and a step may overwrite it, but the later steps differ"
        if repeats:
            hint = "look for a data position, a counter or a cache, or gradients that were accumulating"
            return "fail", [f"lost hidden state: {seen}", hint]
        return "inconclusive", [f"no evidence: {seen}", f"so do two resumed runs; {MAKE_IT_REPEAT}"]
    if untested:
        return "inconclusive", [f"no evidence: {untested}"]
    return "pass", []
