"""One checkpoint put to the test: the runs that it takes, in order, and their verdict."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks import random_state
from conformance.frameworks.resumable import Checkpoint, Resumable
from conformance.results.check import CheckResult
from conformance.results.finding import Finding
from conformance.results.text import clipped
from conformance.tensors.arrays import loaded
from conformance.weights.resume import loads, saves
from conformance.weights.resume.histories import (
    MAKE_IT_REPEAT,
    NEARLY_RIGHT,
    Controls,
    History,
    compare_histories,
    differs,
)
from conformance.weights.resume.idle_parts import idle_schedulers, not_put_back, why_untested
from conformance.weights.resume.recording import Recording
from conformance.weights.resume.run_entries import LAZY
from conformance.weights.resume.run_state import POSITION, RunState, unseen
from conformance.weights.resume.ties import UNTIED, changed_ties, layout_of

_NO_TRUTH = "a save that disturbs what cannot be seen, as two runs from the same seeds differ"
_NO_RELOAD = "a load that is skipped at step 0, as load does not work on a run that has trained"
_ONE_LOAD = "memory shared with the checkpoint, as it cannot be loaded a second time"
_LATER = "only in later steps"
_CONFIRMATIONS = 4


class _Ended(Exception):
    """Ends a trial early, with its result."""


def must_keep_pace() -> bool:
    """In a process group every rank has to take the same steps, whatever it has found."""
    return bool(loaded("torch")) and frameworks.torch.training.is_distributed()


@dataclass(frozen=True)
class Trial:
    loop: Resumable
    checkpoint: Checkpoint
    steps: int
    seeds: dict[str, Any]  # of the global generators, for a run from the start
    put_back: Callable[[], None]  # what the runs share with the caller
    taken: dict[Checkpoint, RunState]  # the weights in each checkpoint so far; a trial adds its own

    def result(self) -> CheckResult | None:
        """None if the training ends before it can go on from this checkpoint."""
        result = self._attempt()
        if result is None or must_keep_pace() or not _rests_on_bits(result):
            return result
        # Kernels that add in any order may still give the same bits twice. A fault shows every time.
        for number in range(_CONFIRMATIONS):
            with suppress(Exception):  # `save` need only work once
                if (again := self._anew(number)._attempt()) is not None and again.status != "fail":
                    fact = "no evidence: the later steps differ, but not in the same way in each try"
                    return replace(result, status="inconclusive", diagnosis=(fact, MAKE_IT_REPEAT))
        return result

    def _anew(self, number: int) -> "Trial":
        step, path = self.checkpoint.step, self.checkpoint.path
        (folder := path.parent.with_name(f"{path.parent.name}-{number}")).mkdir()
        return dataclasses.replace(self, checkpoint=Checkpoint(step, folder / path.name), taken={})

    def _attempt(self) -> CheckResult | None:
        try:
            return self._examine()
        except _Ended as ended:
            result: CheckResult = ended.args[0]
            return result

    def _examine(self) -> CheckResult | None:
        truth = self._never_saving()
        if not truth.later:
            return None
        is_start = not self.checkpoint.step
        if is_start and any(value.fingerprint == LAZY for value in truth.built.values()):
            return _not_examined("a lazy module has no weights yet")
        original, hidden = self._saving()
        self.taken[self.checkpoint] = loads.trained_weights(original)
        # A trainer's script seeds itself as it did before, and may then make or split its data at random.
        second_seeds = self.seeds if self.loop.is_trainer else random_state.get_states()
        has_truth, disturbed = self._disturbed(truth, original)
        if disturbed is not None and not must_keep_pace():
            return disturbed
        idle = self._why_idle(original)

        resumed = self._resumed(run := self._build(second_seeds), original)
        if is_start and self._gives_another(original, resumed):
            return _not_examined("load gives the later one, which save has left elsewhere than at path")
        needs_controls = differs(original, resumed) or must_keep_pace()
        reloaded = None
        if needs_controls or is_start:
            reloaded = self._if_possible(run, original, self.steps if needs_controls else 0)
        del run
        again = self._if_possible(self._build(second_seeds), original, steps=0)
        causes = loads.shared_memory(original, resumed, again)
        causes |= changed_ties(original.layouts, resumed.layouts, original.moves)
        if is_start and reloaded and not causes:
            causes = loads.skipped(resumed, reloaded)
        controls = None
        if needs_controls and (not causes or must_keep_pace()):
            controls = Controls(truth.built, self._resumed(self._build(second_seeds), original), reloaded)

        result = compare_histories(original, resumed, controls, hidden, idle, is_explained=bool(causes))
        if not has_truth and (names := saves.lasting(original, resumed)):
            disturbed = _failure({f"{saves.DISTURBS}: {saves.what_it_does(original, names)}": names}, "save")
        if disturbed is not None:
            return disturbed
        if causes:
            return _explained(result, causes)
        gaps = {_NO_TRUTH: not has_truth, _ONE_LOAD: again is None, _NO_RELOAD: is_start and reloaded is None}
        return replace(result, untested=tuple(gap for gap, applies in gaps.items() if applies))

    def _build(self, seeds: dict[str, Any]) -> Any:
        self.put_back()
        random_state.set_states(seeds)
        return self.loop.build()

    def _recording(self, run: Any, steps: int | None = None) -> Recording:
        return Recording(self.loop, run, self.checkpoint, self.steps if steps is None else steps)

    def _never_saving(self) -> History:
        return self._recording(self._build(self.seeds)).train(saves=False)

    def _saving(self) -> tuple[History, list[str]]:
        recording = self._recording(run := self._build(self.seeds))
        try:
            return recording.train(saves=True), unseen(self.loop.view(run))
        except Exception as error:
            if recording.stage in ("saved", "steps"):  # the run that never saved took these steps
                so_far = History({}, {}, {}, recording.before_save, recording.altered)
                cause = f"{saves.DISTURBS}: {saves.what_it_does(so_far, [])}"
                causes = {cause: list(so_far.altered), f"step {recording.done + 1} then {_raises(error)}": []}
                raise _Ended(_failure(causes, "save")) from error
            if recording.stage == "save" and self._is_finding(error):
                if self._saves_only_once():
                    raise _Ended(_not_examined("save works only once, and elsewhere than at path")) from error
                raise _Ended(_failure({f"the save {_raises(error)}": []}, "save")) from error
            raise

    def _disturbed(self, truth: History, original: History) -> tuple[bool, CheckResult | None]:
        """Whether the truth can be compared with, and the failure that it shows."""
        has_truth = saves.are_twins(truth, original)
        departed = saves.departures(truth, original) if has_truth else {}
        if departed or must_keep_pace():
            repeated = self._never_saving()
            has_truth = has_truth and not saves.departures(truth, repeated)
            departed = {x: each for x, each in departed.items() if truth.of(x) == repeated.of(x)}
        if not (has_truth and departed):
            return has_truth, None
        names = list(departed)
        steps = (
            n
            for n, state in truth.later.items()
            if _part(state, names) != _part(original.later.get(n, {}), names)
        )
        causes = {
            f"{saves.DISTURBS}: {saves.what_it_does(original, names)}": [],
            f"step {next(steps, max(truth.later) + 1)} differs from that of a run that never saved": names,
        }
        is_seen = departed.keys() & original.altered.keys()
        return True, _failure(causes, "save", "" if is_seen else _LATER)

    def _why_idle(self, original: History) -> str:
        built, saved = original.built, original.before_save
        if not self.checkpoint.step:
            return ""
        # A trainer's scheduler that waits for the epoch's end is examined there.
        if schedulers := [] if self.loop.is_trainer else idle_schedulers(built, saved):
            run = self._build(self.seeds)
            schedulers = not_put_back(schedulers, run, lambda: self._recording(run, 0).resume(built), saved)
        return why_untested(built, saved, original.last, schedulers)

    def _resumed(self, run: Any, original: History) -> History:
        recording = self._recording(run)
        try:
            resumed = recording.resume(original.built)
        except Exception as error:
            if not self._is_finding(error):
                raise
            what = "the load" if recording.stage == "load" else f"after the load, step {recording.done + 1}"
            # Untied weights are more weights than the optimizer's state was saved for.
            untied = changed_ties(original.layouts, [layout_of(self.loop.view(run))], lambda _: False)
            untied = {cause: names for cause, names in untied.items() if cause.startswith(UNTIED)}
            raise _Ended(_failure(untied | {f"{what} {_raises(error)}": []}, "load")) from error
        if resumed.later.keys() != original.later.keys():
            cause = f"the resumed run ends after step {recording.done}, and not after {max(original.later)}"
            raise _Ended(_failure({cause: []}, "step"))
        return resumed

    def _if_possible(self, run: Any, original: History, steps: int) -> History | None:
        try:
            history = self._recording(run, steps).resume(original.built)
        except Exception:  # `load` need only work once and on a new run, and a used one's data may be spent
            return None
        return history if not steps or history.later.keys() == original.later.keys() else None

    def _elsewhere(self) -> list[Checkpoint]:
        """The earlier checkpoints that `save` put in a place of its own, where they may be in the way."""
        return [each for each in self.taken if each != self.checkpoint and not each.path.exists()]

    def _gives_another(self, original: History, resumed: History) -> bool:
        others = (self.taken[each] for each in self._elsewhere())
        is_own = loads.trained_weights(original).items() <= resumed.at_checkpoint.items()
        return not is_own and any(
            weights and weights.items() <= resumed.at_checkpoint.items() for weights in others
        )

    def _saves_only_once(self) -> bool:
        try:
            for checkpoint in self._elsewhere():
                Recording(self.loop, self._build(self.seeds), checkpoint, 0).train(saves=True)
        except Exception:
            return True
        return False

    def _is_finding(self, error: Exception) -> bool:
        """Functions that fail at an ordinary checkpoint just do not work, and their traceback says why."""
        return not isinstance(error, InputError) and (self.loop.is_trainer or not self.checkpoint.step)


def _rests_on_bits(result: CheckResult) -> bool:
    """Whether it fails by nothing but what a step that does not repeat would show too."""
    return result.status == "fail" and all(
        row.ok or row.cause in (NEARLY_RIGHT, _LATER) or (row.state == "diverged" and row.group != POSITION)
        for row in result.rows
    )


def _part(state: RunState, names: list[str]) -> list[object]:
    return [state.get(name) for name in names]


def _raises(error: Exception) -> str:
    return f"raises {type(error).__name__}: {clipped(' '.join(str(error).split()), 200)}"


def _rows(causes: loads.Causes, stage: str, cause: str = "") -> tuple[Finding, ...]:
    names = dict.fromkeys(name for each in causes.values() for name in each) or ["checkpoint"]
    return tuple(Finding(stage=stage, tensor=name, ok=False, state="wrong", cause=cause) for name in names)


def _failure(causes: loads.Causes, stage: str, cause: str = "") -> CheckResult:
    return CheckResult(
        check="resume", status="fail", diagnosis=tuple(causes), rows=_rows(causes, stage, cause)
    )


def _not_examined(why: str) -> CheckResult:
    return CheckResult(
        check="resume", status="pass", untested=(f"a checkpoint at step 0, as {why}",), rows=()
    )


def _explained(result: CheckResult, causes: loads.Causes) -> CheckResult:
    """With these causes in the place of a guess at hidden state."""
    lost = (line for line in result.diagnosis if line.startswith("lost") and "hidden" not in line)
    rows = (*_rows(causes, "load"), *result.rows)
    return replace(result, status="fail", diagnosis=(*causes, *lost), rows=rows)
