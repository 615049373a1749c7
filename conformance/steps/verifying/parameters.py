"""Is everything trainable trained, and does nothing else move?"""

from collections.abc import Iterator

from conformance.results.finding import stated
from conformance.results.text import some
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, by_design
from conformance.steps.verifying.dead import dead_among, idle_among, module_of
from conformance.tensors.values import equal

# By the finding's message: the stage and the cause.
_FAULTS = {
    "differs between ranks": ("update", "the ranks end with other values of {}: are gradients averaged?"),
    "in no optimizer": ("setup", "no optimizer holds {}, which get gradients and so are meant to be trained"),
    "moved": ("update", "the step changes {}, though they are frozen or in no optimizer"),
    "frozen": ("update", "{} are frozen, but keep a gradient, so the optimizer moves them: set it to None"),
    "made in the step": ("setup", "the step makes new parameters each time, which nothing trains"),
    "put back": ("update", "the update of {} is undone after optimizer.step()"),
    "changed by other code": ("update", "the step changes {} outside the optimizer: does a copy share them?"),
    "drifts": ("buffers", "a frozen layer is in training mode, so {} still move; call eval() on it"),
    "gets no gradient": ("gradient", "no gradient reaches {}: the loss does not use them"),
    "zero, or only rounding": (
        "gradient",
        "the gradient of {} is dead: zero or only rounding on every batch",
    ),
}
_MOST_NAMED = 12
Faults = Iterator[tuple[str, list[str]]]  # each kind, with the names that show it, which may be none


def parameters(bench: Bench, draft: Draft) -> None:
    history = bench.training.history
    optimized = {name for each in history.of("update") for name in each.params}
    reached = {name for each in history.of("backward") for name in each.params}
    graded = {name for name in bench.training.graded if bench.runner.params[name].trainable}
    reached = set().union(*bench.runner.gathered(reached | graded))
    for faults in (_left_out, _moved, _without_gradient):
        for message, names in faults(bench, draft, optimized, reached):
            if names := [name for name in names if not bench.declares(name)]:
                stage, cause = _FAULTS[message]
                draft.fail(stage, names, message, cause.format(some(names)))
                draft.notes.append(by_design(*names[:_MOST_NAMED]))
                return
    for name in sorted(history.unseen):
        message = "it trains parameters that the run did not hold at the start"
        draft.doubt("setup", name, message, "make every layer in build(), or in the module's __init__")
    if history.has_strangers:
        draft.untested.append("parameters that get gradients, but are no part of what build() returns")
    draft.rows += [stated("setup", name, "agrees") for name in bench.runner.params]


def _left_out(bench: Bench, draft: Draft, optimized: set[str], reached: set[str]) -> Faults:
    params, trained = bench.runner.params, optimized | bench.training.moved
    left_out = [name for name, param in params.items() if param.trainable and name not in trained]
    # What gets no gradient, or is in evaluation mode, is a teacher that nobody troubled to freeze.
    forgotten = [name for name in left_out if name in reached and params[name].in_training_mode]
    yield "in no optimizer", forgotten
    yield "made in the step", ["parameters"] if bench.training.history.makes_params else []
    if teachers := [name for name in left_out if name not in forgotten]:
        draft.notes.append(f"taken to be frozen, as no optimizer holds them: {some(teachers)}")


def _moved(bench: Bench, draft: Draft, optimized: set[str], reached: set[str]) -> Faults:
    params, training = bench.runner.params, bench.training

    def touched(how: str) -> list[str]:
        return [name for name in training.touched if training.touched[name] == how]

    yield "differs between ranks", training.history.apart
    yield "moved", sorted(training.moved - training.following - reached)
    stale = {name for name in training.graded - reached if not params[name].trainable}
    updates = (each for stretch in training.stretches for each in stretch.updates)
    moved = {x for y in updates for x in stale & y.grads.keys() if not equal(y.before[x], y.after[x])}
    yield "frozen", sorted(moved)
    yield "put back", touched("undone")
    yield "changed by other code", touched("")
    live = {module_of(name) for name, param in params.items() if param.trainable or name in training.moved}
    frozen = set(map(module_of, params)) - live
    yield (
        "drifts",
        sorted(x for x in training.statistics if module_of(x) in frozen and ".running_" in f".{x}"),
    )
    if optimized and (by_hand := sorted(training.moved & reached)):
        draft.untested.append(f"the update of {some(by_hand)}, which the step makes itself")
    if averaged := sorted(training.following - reached):
        draft.untested.append(f"the rate at which {some(averaged)} follow the trained weights")
    if clamped := touched("clamped"):
        draft.notes.append(f"the step clamps {some(clamped)}")


def _without_gradient(bench: Bench, draft: Draft, optimized: set[str], reached: set[str]) -> Faults:
    params = bench.runner.params
    trained = [name for name in params if params[name].trainable and params[name].size and name in optimized]
    dead, spared = dead_among(bench, trained, reached)
    if spared:
        draft.notes.append(f"the loss does not depend on {some(spared)}, as with a bias before a norm")
    if idle := idle_among(bench, dead):
        draft.untested.append(f"experts or layers that these batches never chose: {some(idle)}")
    unused = [name for name in dead if name not in idle and name not in reached]
    if spare := [name for name in unused if params[name].library not in ("", "peft")]:
        draft.untested.append(f"parts of the library's model that this step does not use: {some(spare)}")
    yield "gets no gradient", [name for name in unused if name not in spare]
    yield "zero, or only rounding", [name for name in dead if name not in idle and name in reached]
