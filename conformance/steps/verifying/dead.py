"""Tells a dead gradient from one that is small, is late to start, or belongs to an idle expert."""

import re
from collections import defaultdict

from conformance.frameworks.trial import Trial
from conformance.results.finding import Place
from conformance.steps.verifying.bench import Bench


def dead_among(bench: Bench, names: list[str], reached: set[str]) -> list[str]:
    """A weight that starts at zero, as LoRA's B does, hides the gradients before it until it has moved."""
    if not bench.exact_lengths:
        return [name for name in names if name not in reached]
    alive: set[str] = set()

    def remaining(lengths: dict[str, float]) -> list[str]:
        alive.update(x for x, length in lengths.items() if length > bench.single_spread[Place("gradient", x)])
        living = {".".join(name.split(".")[:depth]) for name in alive for depth in range(name.count(".") + 1)}
        # One vector in a living module is a key's bias, or a bias before a norm.
        spared = {x for x in reached if module_of(x) in living and not _is_matrix(bench, x)}
        return [name for name in names if name not in alive and name not in spared]

    dead, tried = remaining(bench.exact_lengths), None
    while reached.intersection(dead) and tried != alive:
        tried = set(alive)
        for batch in range(len(bench.runner.loop.batches)):
            if reached.intersection(dead):
                dead = remaining(bench.run(Trial(batch, wide=True, shaken=frozenset(alive))).lengths)
    return dead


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
