"""Is everything trainable trained, and does nothing else move?"""

import re
from collections import defaultdict
from collections.abc import Iterator

from conformance.frameworks.trial import Trial
from conformance.results.finding import Place, stated
from conformance.results.text import some
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import Bench, by_design


def parameters(bench: Bench, draft: Draft) -> None:
    for stage, names, message, cause in _faults(bench, draft):
        if names := [name for name in names if not bench.declares(name)]:
            draft.fail(stage, names, message, cause.format(some(names)))
            draft.notes.append(by_design(*names[:3]))
            return
    draft.rows += [stated("setup", name, "agrees") for name in bench.runner.params]


def _faults(bench: Bench, draft: Draft) -> Iterator[tuple[str, list[str], str, str]]:
    """Each kind of fault, with the names that show it, which may be none."""
    params, training = bench.runner.params, bench.training
    events = training.history.events
    optimized = {name for each in events if each.kind == "update" for name in each.params}
    reached = {name for each in events if each.kind == "backward" for name in each.params} | training.graded
    reached = set().union(*bench.runner.gathered(reached))
    trainable = [name for name, param in params.items() if param.trainable]
    yield (
        "update",
        training.history.apart,
        "differs between ranks",
        "the ranks end with other values of {}: are their gradients averaged?",
    )

    left_out = [name for name in trainable if name not in optimized and name not in training.moved]
    # What gets no gradient, or is in evaluation mode, is a teacher that nobody troubled to freeze.
    forgotten = [name for name in left_out if name in reached and params[name].in_training_mode]
    yield (
        "setup",
        forgotten,
        "in no optimizer",
        "no optimizer holds {}, which get gradients and so are meant to be trained",
    )
    if teachers := [name for name in left_out if name not in forgotten]:
        draft.notes.append(f"taken to be frozen, as no optimizer holds them: {some(teachers)}")

    by_hand = [name for name in training.moved if name in reached]
    if by_hand and optimized:
        draft.untested.append(f"the update of {some(sorted(by_hand))}, which the step makes itself")
    if averaged := sorted(training.following.difference(by_hand)):
        draft.untested.append(f"the rate at which {some(averaged)} follow the trained weights")
    strays = sorted(training.moved - training.following - reached)
    yield "update", strays, "moved", "the step changes {}, though they are frozen or in no optimizer"
    touched = {
        kind: [x for x, how in training.touched.items() if how == kind] for kind in ("undone", "", "clamped")
    }
    yield "update", touched["undone"], "put back", "the update of {} is undone after optimizer.step()"
    yield (
        "update",
        touched[""],
        "changed by other code",
        "the step changes {} outside the optimizer, as an average or a copy that shares their memory would",
    )
    if touched["clamped"]:
        draft.notes.append(f"the step clamps {some(touched['clamped'])}")
    frozen_layers = {_module(x) for x in params} - {_module(x) for x in (*trainable, *training.moved)}
    drifting = sorted(
        x for x in training.statistics if _module(x) in frozen_layers and ".running_" in f".{x}"
    )
    yield (
        "buffers",
        drifting,
        "moved",
        "a frozen layer is in training mode, so its statistics {} still move; call eval() on it",
    )

    dead = _dead(
        bench, [name for name in trainable if name in optimized and name not in training.graded - reached]
    )
    if idle := _idle(bench, dead):
        draft.untested.append(f"experts or layers that these batches never chose: {some(idle)}")
    unused = [name for name in dead if name not in idle and name not in reached]
    if spare := [name for name in unused if params[name].library not in ("", "peft")]:
        draft.untested.append(f"parts of the library's model that this step does not use: {some(spare)}")
    yield (
        "gradient",
        [x for x in unused if x not in spare],
        "gets no gradient",
        "no gradient reaches {}: the loss does not use them",
    )
    faint = [name for name in dead if name not in idle and name in reached]
    yield (
        "gradient",
        faint,
        "zero, or only rounding",
        "the gradient of {} is dead: zero or only rounding on every batch, as the loss does not depend on them",
    )


def _dead(bench: Bench, names: list[str]) -> list[str]:
    """A weight that starts at zero, as LoRA's B does, hides the gradients before it until it has moved."""
    has_gradient = {
        name for each in bench.training.history.events if each.kind == "backward" for name in each.params
    }
    has_gradient = set().union(*bench.runner.gathered(has_gradient | bench.training.graded))
    if not bench.exact_lengths:
        return [name for name in names if name not in has_gradient]
    alive: set[str] = set()

    def remaining(lengths: dict[str, float]) -> list[str]:
        alive.update(x for x, length in lengths.items() if length > bench.single_spread[Place("gradient", x)])
        living = {".".join(name.split(".")[:depth]) for name in alive for depth in range(name.count(".") + 1)}
        # One vector in a living module is a key's bias, or a bias before a norm.
        is_whole = (
            x for x in names if _module(x) not in living or _is_matrix(bench, x) or x not in has_gradient
        )
        return [name for name in is_whole if name not in alive]

    dead, tried = remaining(bench.exact_lengths), None
    while set(dead) & has_gradient and tried != alive:
        tried = set(alive)
        for batch in range(len(bench.runner.loop.batches)):
            if set(dead) & has_gradient:
                dead = remaining(bench.run(Trial(batch, wide=True, shaken=frozenset(alive))).lengths)
    return dead


def _idle(bench: Bench, dead: list[str]) -> list[str]:
    """Those of a numbered module that is idle as a whole, in a step that chooses among such modules."""
    members = defaultdict(list)
    for name in (name for name, param in bench.runner.params.items() if param.trainable):
        for number in re.finditer(r"\d+(?=\.|$)", name):
            members[name[: number.start()], number[0]].append(name)
    idle = {key for key, names in members.items() if set(names) <= set(dead)}
    busy = {family for family, _ in members.keys() - idle}
    chooses = any(bench.runner.gathered(bench.eager.survey.has_routing or bench.eager.is_random))
    excused = {x for key in idle if key[0] in busy and (chooses or "expert" in key[0]) for x in members[key]}
    return [name for name in dead if name in excused]


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _is_matrix(bench: Bench, name: str) -> bool:
    return bench.runner.params[name].ndim > 1 and "bias" not in name.rpartition(".")[2]
