"""Does a functional step carry over to the next one all that it should?"""

from conformance.frameworks.history import Dropped
from conformance.results.finding import stated
from conformance.results.text import some
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, by_design

_CAUSES: dict[Dropped, tuple[str, str]] = {
    "weights": ("update", "the new values of {} are computed, and never written back to the run"),
    "optimizer": ("update", "the optimizer's new state is never written back to the run: {}"),
    "statistics": ("buffers", "the new batch statistics or averages are never written back to the run: {}"),
    "made anew": ("update", "the {} is zero again in each step: it is made anew, or never written back"),
}
_MOST_NAMED = 12


def carried(bench: Bench, draft: Draft) -> None:
    if not bench.runner.is_functional:
        return
    history = bench.training.history
    for kind, (stage, cause) in _CAUSES.items():
        if names := [x for x, found in history.dropped.items() if found == kind and not bench.declares(x)]:
            draft.fail(stage, names, "never written back", cause.format(some(names)))
            draft.notes.append(by_design(*names[:_MOST_NAMED]))
            return
    if lines := [each for each in history.repeated_draws if not bench.declares(each)]:
        cause = f"the random key that is used at {some(lines)} is the same in every step"
        draft.fail("forward", lines, "draws the same numbers", f"{cause}, so its mask or noise repeats")
        draft.notes.append(by_design(*lines))
    elif names := [each for each in history.apart if not bench.declares(each)]:
        cause = f"the devices end with other values of {some(names)}: are the gradients averaged?"
        draft.fail("update", names, "differs between devices", cause)
    else:
        draft.rows.append(stated("update", "all", "agrees"))
