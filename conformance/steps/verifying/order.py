"""Do the backward passes, the clip, the update and the schedule come in the right order?"""

from collections.abc import Iterator

from conformance.errors import InputError
from conformance.frameworks.history import Event, History
from conformance.results.finding import stated
from conformance.results.text import some
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, by_design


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
    elif not _is_clean(history, steps, draft):
        draft.notes.append(by_design("order"))
    elif causes := [
        x for events, has in zip(steps, updating, strict=True) if has for x in _misplaced_clips(events)
    ]:
        draft.fail("update", ["clipping"], "out of order", causes[0])
    else:
        draft.rows.append(stated("update", "all", "agrees"))


def _is_clean(history: History, steps: list[list[Event]], draft: Draft) -> bool:
    """Each update takes the backward passes of its own step, and none is thrown away."""
    backward = {each.passes[0]: each for each in history.events if each.kind == "backward"}
    for events in steps:
        updates = [each for each in events if each.kind == "update"]
        for at, update in enumerate(updates):
            spent = {x for each in updates[:at] if each.params & update.params for x in each.passes}
            old = [
                x for x in update.passes if x not in backward or backward[x].step < update.step or x in spent
            ]
            if old:
                origin = "build()" if old[0] not in backward else "the update before"
                cause = f"gradients are left over from {origin}: is {update.name}.zero_grad() missing?"
                draft.fail("gradient", sorted(update.params), f"not cleared before step {update.step}", cause)
                return False
        used = {each for update in updates for each in update.passes}
        held = frozenset().union(*(update.params for update in updates))
        if lost := [
            x for x in events if x.kind == "backward" and x.passes[0] not in used and x.params & held
        ]:
            cause = "gradients are cleared before any update uses them: is zero_grad() misplaced?"
            draft.fail("gradient", sorted(lost[0].params & held), "thrown away", cause)
            return False
    return True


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


def schedule(bench: Bench, draft: Draft) -> None:
    history = bench.training.history
    updates = [each for each in history.events if each.kind == "update"]
    is_stated = "lr" in bench.settings  # then the update's replay is the judge
    for name, has_optimizer in history.schedulers.items():
        ticks = [each for each in history.events if each.kind == "schedule" and each.name == name]
        own = [each for each in updates if ticks and each.params & ticks[0].params]
        if bench.declares(name):
            draft.untested.append(f"{name}, as declared")
            continue
        if not has_optimizer:
            cause = f"{name} sets the rate of an optimizer that never steps, so the schedule has no effect"
        elif not (ticks and own):
            if not is_stated:
                draft.untested.append(
                    f"{name}, which the step never advances: right only if it goes by epochs"
                )
            continue
        elif (
            each := len(ticks) / max(len(own), len(history.losses))
        ) > 1 and each != bench.runner.rank_count:
            cause = f"{name} takes {each:.3g} steps for each update, so the schedule runs too fast"
        elif history.events.index(ticks[0]) < history.events.index(own[0]) and ticks[0].step == own[0].step:
            cause = f"{name}.step() comes before optimizer.step(), so the schedule's first rate is skipped"
        else:
            cause = ""
        if cause and not (is_stated and has_optimizer):
            draft.fail("update", [name], "out of step with its optimizer", cause)
            draft.notes.append(by_design(name))
        else:
            draft.rows.append(stated("update", name, "agrees"))
