"""Tells a dead gradient from one that is small, is late to start, or belongs to an idle expert."""

import re
from collections import defaultdict

from conformance.frameworks.trial import Trial
from conformance.results.finding import Place
from conformance.steps.verifying.bench import Bench


def dead_among(bench: Bench, names: list[str], reached: set[str]) -> tuple[list[str], list[str]]:
    """With the single vectors that are dead in a living module, as a key's bias is.

    A weight that starts at zero, as LoRA's B does, hides the gradients before it until it has moved.
    """
    unused = [name for name in names if name not in reached]
    if not bench.exact_lengths:
        return unused, []
    alive: set[str] = set()
    seen: set[str] = set()  # what only a later step trains is not

    def faint(lengths: dict[str, float]) -> tuple[list[str], list[str]]:
        seen.update(lengths)
        alive.update(x for x, length in lengths.items() if length > bench.single_spread[Place("gradient", x)])
        living = {".".join(name.split(".")[:depth]) for name in alive for depth in range(name.count(".") + 1)}
        rest = [name for name in names if name in seen and name not in alive]
        spared = [name for name in rest if module_of(name) in living and not _is_matrix(bench, name)]
        return [name for name in rest if name not in spared], spared

    (dead, spared), tried = faint(bench.exact_lengths), None
    while dead and tried != alive:
        tried = set(alive)
        for batch in range(len(bench.runner.loop.batches)):
            if dead:
                dead, spared = faint(bench.run(Trial(batch, wide=True, shaken=frozenset(alive))).lengths)
    return unused + dead, spared


def idle_among(bench: Bench, dead: list[str]) -> list[str]:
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


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_matrix(bench: Bench, name: str) -> bool:
    return bench.runner.params[name].ndim > 1 and "bias" not in name.rpartition(".")[2]
