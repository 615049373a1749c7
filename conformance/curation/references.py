"""Checks the references against the oracle, and rewrites them when the witnesses agree."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

from conformance.errors import InputError
from conformance.faults import FAULTS
from conformance.faults.fault import Fault, planted, rewrite, setting
from conformance.judge import judge_all
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.cache import Cache
from conformance.oracle.expect.record import expect
from conformance.oracle.expect.step import first_step
from conformance.oracle.step import simulate
from conformance.oracle.update import kept
from conformance.results.case import RIGHT, CaseResult
from conformance.results.finding import LIMIT
from conformance.runner.backends import installed_versions, load_adapter
from conformance.runner.case_files import CaseSet
from conformance.runner.engine import Engine
from conformance.runner.references import Entry, References, UnusableReference, Witness, completed
from conformance.runner.workers.execute import Job
from conformance.spec import Arrays, Case, Muon, State
from conformance.spec.declarations import REMEDIED
from conformance.spec.inputs import Inputs, digest, generate

WITNESSES = ("torch", "jax")


class Refused(Exception):
    """The update wrote nothing, for these reasons."""


def check_references(cases: Sequence[Case], among: CaseSet, tick: Callable[[], None]) -> Iterator[str]:
    """What is wrong with the references of these cases."""
    references = among.references
    for case in cases:
        inputs = generate(case)
        try:
            stored, _ = references.load(case, inputs)
        except UnusableReference as problem:
            yield str(problem)
        else:
            if movement := _movement(case, inputs, stored):
                advice = f"if that is meant, run `{references.update} -k {case.name}`"
                yield f"the oracle has left the reference of {case.name}: {movement}; {advice}"
        tick()
    for name in sorted(references.entries.keys() - among.cases.keys()):
        yield f"{name} has a reference but is no case; run `{references.update}`"


def update_references(
    cases: Sequence[Case],
    among: CaseSet,
    tick: Callable[[], None],
    witnesses: Sequence[str] = WITNESSES,
    doing: Callable[[str], None] = lambda _: None,
) -> list[str]:
    """Returns what moved. Nothing is written unless every case is fit to be a reference.

    Each case ticks once per witness, and twice more.
    """

    def each_case(phase: str) -> Iterator[Case]:
        for case in cases:
            doing(f"{phase} {case.name}")
            yield case
            tick()

    references = among.references
    whole = len(cases) == len(among.cases)
    old = references.entries_to_update(whole=whole)
    testimony: dict[str, dict[str, CaseResult]] = {case.name: {} for case in cases}
    with ExitStack() as stack:
        # Witnesses start from the same state, so they can share the first step's ensemble.
        shared = Path(stack.enter_context(TemporaryDirectory()), "oracle")
        engines = [stack.enter_context(Engine(name, cases=among, cache=Cache(shared))) for name in witnesses]
        hearings = {engine: _testimony(engine, cases) for engine in engines}
        for case in cases:
            for engine, results in hearings.items():
                doing(f"{engine.adapter.name} runs {case.name}")
                testimony[case.name][engine.adapter.name] = next(results)
                tick()
            shutil.rmtree(shared, ignore_errors=True)
    heard = [result for results in testimony.values() for result in results.values()]
    objections = [result.summary() for result in heard if result.status in ("fail", "error", "inconclusive")]
    idle = [case for case in each_case("leaving out the step of") if not _needs_a_step(case)]
    objections += [f"{case.name} would pass with no step taken" for case in idle]
    if objections:
        raise Refused("\n\n".join(objections))

    entries = {name: entry for name, entry in old.items() if name in among.cases or not whole}
    moved = [f"{name}: removed" for name in old.keys() - entries.keys()]
    versions = {e.adapter.name: ", ".join(map(" ".join, e.versions.items())) for e in engines}
    for case in each_case("storing"):
        inputs = generate(case)
        change = _change(case, inputs, references)
        content = (
            references.add_file(case.name, first_step(case, inputs)) if change else old[case.name].content
        )
        entries[case.name] = _entry(digest(case, inputs), content, testimony[case.name], versions)
        moved += [f"{case.name}: {change}"] if change else []
    references.commit(entries)
    if whole:
        references.remove_strays()
    return moved


def _testimony(engine: Engine, cases: Sequence[Case]) -> Iterator[CaseResult]:
    modes = [mode.name for mode in engine.adapter.modes]
    mode = REMEDIED if REMEDIED in modes else modes[0]  # so that it vouches for the most tensors
    for job, attempt in engine.attempts(Job(*float64_twin(case, generate(case)), mode) for case in cases):
        yield engine.verdict(job, attempt, first_step(job.case, job.inputs))


def installed_witnesses() -> list[str]:
    """A user's own cases make do with one."""
    found = []
    for name in WITNESSES:
        with suppress(InputError):
            installed_versions(load_adapter(name))
            found.append(name)
    if not found:
        raise InputError("a reference needs a witness: install PyTorch, or JAX with Flax and Optax")
    return found


def float64_twin(case: Case, inputs: Inputs) -> tuple[Case, Inputs]:
    """The same case on the same numbers, with nothing rounded to less than float64."""

    def widen(arrays: Arrays) -> Arrays:
        return {name: x if x.dtype.kind in "biu" else x.astype(np.float64) for name, x in arrays.items()}

    twin = rewrite(msgspec.structs.replace(case, precision="float64"), setting(Muon, bf16_inside=False))
    assert isinstance(twin, Case)
    state = inputs.state
    slots = {param: widen(held) for param, held in state.slots.items()}
    batches = tuple(
        replace(batch, micro_batches=tuple(replace(m, arrays=widen(m.arrays)) for m in batch.micro_batches))
        for batch in inputs.batches
    )
    params, buffers, averages = map(widen, (state.params, state.buffers, state.averages))
    return twin, Inputs(State(params, buffers, slots, state.counters, averages=averages), batches)


def _needs_a_step(case: Case) -> bool:
    inputs = generate(case)

    def scores(fault: Fault, inputs: Inputs) -> Iterator[float]:
        with planted([fault], case):
            idle = simulate(case, inputs, Arithmetic())
        return (c.score for c in judge_all(*expect(case, inputs, idle)).comparisons if c.at.stage == "update")

    # A wrong element costs the whole ensemble. Mostly one small tensor settles it, in the first step.
    smallest = min(case.trainable(), key=lambda name: inputs.state.params[name].size)
    one_idle = Fault(formulas={kept: lambda _, __, old, new: new | {smallest: old[smallest]}})
    if any(score > 2 * LIMIT for score in scores(one_idle, replace(inputs, batches=inputs.batches[:1]))):
        return True
    return any(score > LIMIT for score in scores(FAULTS["weights-not-written"], inputs))


def _change(case: Case, inputs: Inputs, references: References) -> str:
    if case.name not in references.entries:
        return "new"
    try:
        movement = _movement(case, inputs, completed(references.stored(case.name), case, inputs))
    except UnusableReference:
        return "was missing or damaged"
    if references.entries[case.name].case != digest(case, inputs):
        return f"the case changed; {movement or 'no number moved'}"
    return movement


def _movement(case: Case, inputs: Inputs, stored: Arrays) -> str:
    """How the oracle differs from a stored first step, if by more than float64 rounding."""
    now = first_step(case, inputs)
    if {name: x.shape for name, x in now.items()} != {name: x.shape for name, x in stored.items()}:
        return "it has other tensors or shapes"
    if all(np.array_equal(x, stored[name]) for name, x in now.items()):
        return ""
    twin, inputs = float64_twin(case, inputs)
    judgement = judge_all(*expect(twin, inputs, simulate(twin, inputs, Arithmetic()))).held_to(stored)
    moved = {
        c.at.tensor: np.abs(c.error).max()
        for c in judgement.comparisons
        if c.at.stage == "reference" and not c.ok
    }
    return ", ".join(f"{name} moved by {distance:.2g}" for name, distance in moved.items())


def _entry(case: str, content: str, results: dict[str, CaseResult], versions: dict[str, str]) -> Entry:
    def names(declared: Sequence[str]) -> tuple[str, ...]:
        return tuple(text.partition(":")[0] for text in declared)

    agreeing = {name: result for name, result in results.items() if result.status in RIGHT}
    return Entry(
        case,
        content,
        {name: Witness(versions[name], names(r.conventions), r.left_out) for name, r in agreeing.items()},
        {name: "not installed" for name in WITNESSES if name not in results}
        | {
            name: f"known bug {', '.join(names(result.known_bugs))}" if result.known_bugs else result.message
            for name, result in results.items()
            if name not in agreeing
        },
    )
