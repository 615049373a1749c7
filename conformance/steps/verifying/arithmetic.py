"""The step's numbers against other ways to compute them: again, eagerly, without checkpoints, in float64."""

import math
from contextlib import suppress
from dataclasses import replace

from conformance.errors import InputError
from conformance.frameworks.trial import CannotRun, Outcome, Trial
from conformance.judge import judge
from conformance.judge.norms import Length
from conformance.results.finding import LIMIT, Finding, stated
from conformance.results.text import some
from conformance.spec.precision import SINGLE
from conformance.steps.draft import Draft
from conformance.steps.verifying.bench import LOSS, Bench, by_design, is_finite, values_of, wrong
from conformance.steps.verifying.locating import suspects

_NO_REPEAT = "the step does not repeat: from the same weights, batch and seeds it gives other numbers"


def finite(bench: Bench, draft: Draft) -> None:
    real = bench.real
    if not (real.grads or any(each.params for each in bench.training.history.of("backward"))):
        if bench.training.history.has_strangers:
            raise InputError("step trains other parameters than those of the run that build() returns")
        cause = "no parameter gets a gradient: is backward() missing, or the loss detached?"
        draft.fail("gradient", ["all"], "no gradient", cause)
    elif not all(math.isfinite(each.loss) for each in real.objectives):
        draft.fail("forward", ["loss"], "not finite", "the loss is not finite")
    elif broken := [name for name, length in real.lengths.items() if not math.isfinite(length)]:
        cause = "the loss is finite, but its gradient is not"
        try:
            bench.run(Trial(debugged=True))
        except CannotRun as first:
            cause += f": {first}"
        draft.fail("gradient", broken, "not finite", cause)
    else:
        draft.rows.append(stated("gradient", "all", "agrees"))


def repeat(bench: Bench, draft: Draft) -> None:
    """A sum may take its terms in any order, so two runs whose bits differ are held to the bound."""

    def any_wrong(rows: list[Finding]) -> bool:
        return any(bench.runner.gathered(bool(wrong(rows))))

    first, second = bench.eager, bench.run(Trial(anew=True)) if bench.real.is_compiled else bench.real
    if not any_wrong(rows := _compared(first, second, 0.0)):
        draft.rows += rows
        return
    with suppress(CannotRun):  # float64 shows the faintest randomness
        wide = bench.run(Trial(wide=True, anew=True))
        whole = math.hypot(*wide.lengths.values(), *(each.loss for each in wide.objectives))
        if any_wrong(rows := _compared(wide, bench.run(Trial(wide=True, anew=True)), SINGLE * whole / LIMIT)):
            draft.rows += rows
            draft.blame(f"{_NO_REPEAT}. Does it use an unseeded generator, or memory that it never set?")
            return
    if not any_wrong(rows := bench.judged_repeat(first, second)):
        draft.rows += rows
        draft.notes.append(
            "the step repeats only up to rounding, as it does where a kernel adds in any order"
        )
        return
    third = bench.run(Trial(anew=True))
    if all(any_wrong(bench.judged_repeat(each, third)) for each in (first, second)):
        draft.rows += rows
        hint = "Is there an unseeded generator, memory that is never set, or a race in a kernel?"
        draft.blame(f"{_NO_REPEAT}, by more than rounding in its own dtypes. {hint}")
    else:
        fact = "one of three runs is further from the others than rounding explains"
        draft.doubt(
            "gradient", "all", fact, "a ReLU or a router may lie on its edge; put another batch first"
        )


def _compared(one: Outcome, other: Outcome, sigma: float) -> list[Finding]:
    due, got = (values_of(replace(each, buffers={})) for each in (one, other))
    return [judge(got.get(at), due[at], Length(sigma), at).finding() for at in due]


def compiled(bench: Bench, draft: Draft) -> None:
    real = bench.real
    bench.real = replace(real, grads={}, buffers={})  # nothing later needs them
    if not real.is_compiled:
        return
    rows = bench.judged(values_of(real), values_of(bench.eager))
    if wrong(rows) and any(bench.runner.gathered(real.generators != bench.eager.generators)):
        advice = "check the step without dropout, or call torch.compiler.reset() first"
        draft.doubt("gradient", "all", "compiled code draws other random numbers than eager code", advice)
        return
    draft.rows += rows
    if wrong(rows):
        cause = f"{bench.runner.compiler} gives another {_what(rows)} than eager code"
        draft.blame(cause + suspects(bench, rows))


def checkpointed(bench: Bench, draft: Draft) -> None:
    if not (segments := bench.eager.checkpoints):
        return
    rows = bench.judged(values_of(bench.eager), values_of(bench.run(Trial(checkpointed=False))))
    draft.rows += rows
    if not (names := [row.tensor for row in wrong(rows)]):
        return
    cut = [each for each in segments if each.is_cut_off]
    redrawn = [each for each in segments if not each.keeps_generators]
    if _what(rows) == "buffer":
        cause = f"runs its segment twice, and so updates {some(names)} twice"
    elif cut and not bench.eager.grads.keys() >= set(names):
        cause = f"is reentrant with no input that needs a gradient, so {some(names)} get none"
        cause += "; pass use_reentrant=False"
    elif redrawn and bench.eager.survey.is_random:
        cause = "redraws dropout's random mask when it recomputes, as it has preserve_rng_state=False"
    else:
        cause = "recomputes other values than it first gave. Does the segment hold state or a generator?"
    draft.blame(f"the activation checkpoint at {(cut or redrawn or segments)[0].line} {cause}")
    draft.notes.append(by_design("checkpointing"))


def kernels(bench: Bench, draft: Draft) -> None:
    rows = bench.run(Trial(replayed=True)).kernels
    if left := [row.tensor.partition("(")[0] for row in rows if row.state == "doubtful"]:
        draft.untested.append(f"kernels that cannot be replayed in float64: {some(dict.fromkeys(left))}")
    draft.rows += [row for row in rows if row.state != "doubtful"]
    for row in wrong(rows)[:1]:
        cause = "is wrong in this dtype or on this device: on the same inputs, float64 gives other values"
        draft.blame(f"{row.tensor} {cause}")


def precision(bench: Bench, draft: Draft) -> None:
    observed, dropout = bench.eager, True
    try:
        exact = bench.run(Trial(wide=True, draws=observed.survey.draws))
    except CannotRun:
        if not observed.survey.is_random:
            raise
        exact = bench.run(Trial(wide=True, dropout=(dropout := False)))
        observed = bench.run(Trial(dropout=False))
        draft.untested.append("dropout against float64, where its kernel draws other numbers")
    if not is_finite(exact):
        raise CannotRun("the step is not finite in float64")
    bench.exact_lengths = exact.lengths
    draft.rows += (rows := bench.judged(values_of(observed), values_of(exact), dropout=dropout))
    if wrong(rows):
        cause = f"the {_what(rows)} is further from its float64 value than rounding explains"
        draft.blame(cause + suspects(bench, rows))
    elif length := math.hypot(*exact.lengths.values()):
        spread = bench.spread(dropout=dropout)
        sigma = math.hypot(*(each for at, each in spread.items() if at.stage == "gradient"))
        unseen = LIMIT * sigma / length
        size = f"below {unseen:.1g} of the gradient" if unseen < 0.95 else "as large as the gradient itself"
        draft.untested.append(f"errors of precision {size}, which rounding could explain")


def _what(rows: list[Finding]) -> str:
    stages = {row.stage for row in wrong(rows)}
    return "loss" if LOSS.stage in stages else "gradient" if "gradient" in stages else "buffer"
