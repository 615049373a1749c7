"""Does each scheduler keep step with its optimizer?"""

import math

from conformance.frameworks.history import Event
from conformance.results.finding import stated
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, by_design


def schedule(bench: Bench, draft: Draft) -> None:
    history = bench.training.history
    for name, has_optimizer in history.schedulers.items():
        ticks = [each for each in history.of("schedule") if each.name == name]
        updates = [x for x in history.of("update") if ticks and x.params & ticks[0].params]
        if bench.declares(name):
            draft.untested.append(f"{name}, as declared")
        elif has_optimizer and "lr" in bench.settings:  # the update's replay has seen the rates
            draft.rows.append(stated("update", name, "agrees"))
        elif cause := _cause(bench, name, ticks, updates):
            draft.fail("update", [name], "out of step with its optimizer", cause)
            draft.notes.append(by_design(name))
        elif len(ticks) < max(len(updates), 1):
            draft.untested.append(f"{name}, which not every step advances: right only if it goes by epochs")
        else:
            draft.rows.append(stated("update", name, "agrees"))


def _cause(bench: Bench, name: str, ticks: list[Event], updates: list[Event]) -> str:
    history = bench.training.history
    if not history.schedulers[name]:
        return f"{name} sets the rate of an optimizer that never steps, so the schedule has no effect"
    if history.epochs[name] % 1 and math.isclose(history.epochs[name], history.losses[-1] or 0, rel_tol=1e-2):
        return f"step() of {name} is given the loss, and takes it for the epoch"
    if not updates:
        return ""
    pace = len(ticks) / max(len(updates), len(history.losses))
    if pace > 1 and pace != bench.runner.rank_count:  # Accelerate's takes a step for each rank
        return f"{name} takes {pace:.3g} steps for each update, so the schedule runs too fast"
    if history.events.index(ticks[0]) < history.events.index(updates[0]) and ticks[0].step == updates[0].step:
        return f"step() of {name} comes before the optimizer's, so the schedule's first rate is skipped"
    return ""
