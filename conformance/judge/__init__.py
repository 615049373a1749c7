"""Decides, stage by stage, whether a record is right."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from conformance.judge.elements import Comparison
from conformance.oracle.expect.cache import NO_CACHE, Cache
from conformance.oracle.expect.record import comparisons
from conformance.oracle.expect.structure import diverged_replicas, malformed, misplaced
from conformance.results.finding import STAGES, Finding
from conformance.spec import Arrays, Case
from conformance.spec.inputs import Inputs
from conformance.spec.record import Record

_NEGLIGIBLE = 1 / 16  # of σ: a shift this small leaves a tensor comparable with the reference


@dataclass(frozen=True)
class Judgement:
    comparisons: list[Comparison]
    structural: list[Finding]
    left_out: list[str]  # of the reference stage

    @cached_property
    def findings(self) -> list[Finding]:
        """The earliest step and stage first; the reference, which sums up the others, last."""
        findings = self.structural + [comparison.finding() for comparison in self.comparisons]
        return sorted(findings, key=lambda f: (f.stage == "reference", f.step, STAGES.index(f.stage)))

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.ok]


def judge(
    case: Case,
    inputs: Inputs,
    record: Record,
    *,
    device: str = "cpu",
    reference: Arrays | None = None,
    canonical: Arrays | None = None,
    cache: Cache = NO_CACHE,
) -> Judgement:
    """With no `reference`, the oracle's own first step stands in for it.

    `canonical` is the oracle's first step without any convention or per-rank strategy. Tensors that
    these move away from it cannot be held to the reference, and are left out of that stage.
    """
    kept, left_out = [], set()
    for comparison in chain.from_iterable(comparisons(case, inputs, record, cache=cache)):
        if comparison.stage != "reference" or reference is None:
            kept.append(comparison)
        elif canonical and replace(comparison, observed=canonical[comparison.tensor]).score > _NEGLIGIBLE:
            left_out.add(comparison.tensor)
        else:
            kept.append(replace(comparison, expected=np.asarray(reference[comparison.tensor])))
    return Judgement(
        kept, [*_setup(case, inputs, record, device), *diverged_replicas(record)], sorted(left_out)
    )


def _setup(case: Case, inputs: Inputs, record: Record, device: str) -> Iterator[Finding]:
    def findings(problems: Iterable[tuple[str, str]], step: int, rank: int) -> Iterator[Finding]:
        shown_rank = rank if len(record) > 1 else None
        for tensor, message in problems:
            yield Finding(stage="setup", tensor=tensor, ok=False, message=message, step=step, rank=shown_rank)

    for rank, trace in enumerate(record):
        yield from findings(malformed(case, trace.initial, inputs.state), 0, rank)
        for number, step in enumerate(trace.steps, start=1):
            yield from findings(malformed(case, step.state, inputs.state), number, rank)
            yield from findings(misplaced(case, step.state, step.result, device), number, rank)
            if step.resumed:
                yield from findings(malformed(case, step.resumed, inputs.state), number + 1, rank)
