"""Do the backward passes, the clip and the update come in the right order?"""

from collections.abc import Iterable, Iterator
from itertools import combinations, compress
from typing import NamedTuple

from conformance.errors import InputError
from conformance.frameworks.history import OVER_DEVICES, RATE, Event, History
from conformance.results.finding import stated
from conformance.results.text import some
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, by_design

_CLIPS = ("clip", "clip_by_global_norm", "adaptive_grad_clip")
# These give an update of one size, whatever that of the gradient.
_NORMALISERS = tuple(
    f"scale_by_{name}"
    for name in "adam adamax amsgrad belief factored_rms lion radam rms rss sign stddev yogi".split()  # noqa: SIM905
)
# What must not follow what.
_MISPLACED = (
    (_CLIPS, (*_NORMALISERS, RATE), "so it limits the updates, and not the gradients; put it first"),
    (_NORMALISERS, (RATE,), "and normalises it away"),
    (("add_decayed_weights",), (RATE,), "so the weights grow, and by the whole decay"),
)


class _Fault(NamedTuple):
    params: frozenset[str]
    message: str
    cause: str


def order(bench: Bench, draft: Draft) -> None:
    history = bench.training.history
    steps = [[each for each in history.events if each.step == n + 1] for n in range(len(history.losses))]
    updating = [any(each.kind == "update" for each in events) for events in steps]
    if any(updating) and not (all(updating) or history.is_scaled):
        raise InputError(
            "only some calls of step reach the optimizer; give it all micro-batches of one update"
        )
    if history.is_scaled and not any(updating) and history.idle:
        cause = f"the loss scaler skipped all of {len(steps)} steps, or optimizer.step() is never called"
        draft.fail("update", history.idle, "never stepped", cause)
    elif idle := [name for name in history.idle if not bench.declares(name)]:
        draft.fail("update", idle, "never stepped", f"step() of {some(idle)} is never called")
        draft.notes.append(by_design(*idle))
    elif fault := next(_unclean(history, steps), None):
        draft.fail("gradient", sorted(fault.params), fault.message, fault.cause)
        draft.notes.append(by_design("order"))
    elif cause := next(_misplaced_transformations(history), ""):
        draft.fail("update", ["chain"], "out of order", f"the chain is in the wrong order: {cause}")
        draft.notes.append(by_design("order"))
    elif cause := next((x for events in compress(steps, updating) for x in _misplaced_clips(events)), ""):
        draft.fail("update", ["clipping"], "out of order", cause)
    else:
        draft.rows.append(stated("update", "all", "agrees"))


def _unclean(history: History, steps: list[list[Event]]) -> Iterator[_Fault]:
    """Each update takes the backward passes of its own step and loss, and none is thrown away."""
    backward = {each.passes[0]: each for each in history.of("backward")}
    for events in steps:
        updates = [each for each in events if each.kind == "update"]
        for at, update in enumerate(updates):
            message, missing = (
                f"not cleared in step {update.step}",
                f"is zero_grad() of {update.name} missing?",
            )
            if any(number not in backward for number in update.passes):
                yield _Fault(update.params, message, f"gradients are left over from build(): {missing}")
            for other in (x for x in updates[:at] if x.params & update.params and update.passes):
                if set(update.passes) <= set(other.passes):
                    twice = f"one gradient is used for two updates, by {other.name} and then by {update.name}"
                    yield _Fault(other.params & update.params, "updated twice", twice)
            spent = {x for each in updates[:at] if each.params & update.params for x in each.passes}
            if any(backward[number].step < update.step or number in spent for number in update.passes):
                yield _Fault(
                    update.params, message, f"gradients are left over from the update before: {missing}"
                )
            for other in (x for x in updates if x.params.isdisjoint(update.params)):
                own = [backward[x].params for x in update.passes if x not in other.passes]
                theirs = [backward[x].params for x in other.passes if x in backward]
                if set(other.passes) < set(update.passes) and (
                    mixed := _union(own) & _union(theirs) & update.params
                ):
                    cause = f"the loss of {other.name} leaves gradients that {update.name} adds to its own"
                    yield _Fault(mixed, message, f"{cause}: {missing}")
        used = {each for update in updates for each in update.passes}
        held = _union(update.params for update in updates)
        for lost in (
            x for x in events if x.kind == "backward" and x.passes[0] not in used and x.params & held
        ):
            cause = "gradients are cleared before any update uses them: is zero_grad() misplaced?"
            yield _Fault(lost.params & held, "thrown away", cause)


def _union(names: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset().union(*names)


def _misplaced_transformations(history: History) -> Iterator[str]:
    for chain in sorted(history.chains):
        if OVER_DEVICES in chain:
            yield f"{OVER_DEVICES} comes after a clip or an update, which each makes of its own gradient"
        for earlier, later in combinations(chain, 2):
            for laters, earliers, effect in _MISPLACED:
                if later in laters and earlier in earliers:
                    yield f"{later} comes after {earlier}, {effect}"


def _misplaced_clips(events: list[Event]) -> Iterator[str]:
    for at, clip in enumerate(events):
        if clip.kind != "clip":
            continue
        before, after = (
            [
                x.kind
                for x in part
                if x.kind in ("backward", "update") and (x.params & clip.params or not clip.params)
            ]
            for part in (events[:at], events[at + 1 :])
        )
        is_mended = "update" in after and any(x.kind == "clip" and x.params for x in events[at + 1 :])
        if before[-1:] == ["update"] and after[:1] != ["update"]:
            if not any(x.kind == "clip" and x.params & clip.params for x in events[:at]):
                yield "the clip comes after optimizer.step(), too late to take effect"
        elif not before and not is_mended:
            yield "the clip comes before backward(), when there are no gradients to clip"
        elif not clip.params and not is_mended and not any(x.kind == "clip" and x.params for x in events):
            yield "the clip is given no parameter that has a gradient: is it an iterator that was used up?"
        elif before and clip.params and after[:1] == ["backward"]:
            yield "the clip comes between the backward passes of one update, and not after the last"
