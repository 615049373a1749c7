"""Shows that a mode was in effect, from the program that ran and the arrays that it was given."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.stages import Lowered

from .sharding import Plan

_COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


class Evidence(NamedTuple):
    engaged: bool
    text: str


def gather_evidence(
    plan: Plan, traced: bool, lower: Callable[[], Lowered], params: dict[str, Any]
) -> Evidence:
    """`lower` gives the backward pass's program."""
    how = "the step was traced and compiled" if traced else "the step ran op by op, with no tracing"
    if plan.mode in ("jit", "eager") or not traced:
        return Evidence(traced != (plan.mode == "eager"), how)
    return _recomputation(lower()) if plan.mode == "remat" else _partitioning(plan, lower(), params)


def _recomputation(program: Lowered) -> Evidence:
    # Barriers are how jax.checkpoint keeps XLA from merging a recomputation with the forward pass.
    count = program.as_text().count("optimization_barrier")
    return Evidence(count > 0, f"the backward pass has {count} rematerialised layers")


def _partitioning(plan: Plan, program: Lowered, params: dict[str, jax.Array]) -> Evidence:
    count = len(plan.devices)
    if any(len(x.devices()) < count for x in params.values()):
        return Evidence(False, f"the parameters are not on all {count} devices")
    if set(plan.roles.values()) == {"replicated"}:
        return Evidence(all(x.is_fully_replicated for x in params.values()), f"{count} devices hold replicas")
    if plan.shards > 1 and "manual_computation" not in program.as_text():
        return Evidence(False, "the program has no per-device region")
    collectives = sorted(set(_COLLECTIVE.findall(program.compile().as_text() or "")))
    if not collectives:
        return Evidence(False, "the compiled program exchanges nothing between devices")
    text = f"{count} devices exchange by {', '.join(collectives)}"
    if to_split := [name for name, x in params.items() if any(plan.weight_split(name, x.shape))]:
        stored = sum(not params[name].is_fully_replicated for name in to_split)
        text += f"; {len(to_split)} parameters are split in the step, {stored} of them between steps too"
    return Evidence(True, text)
