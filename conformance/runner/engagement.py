"""Whether a run shows that what it was about was in effect: its mode, kernel, component or precision."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from conformance.diagnosis.what_if import WhatIf
from conformance.faults.fault import Fault
from conformance.oracle.expect.masks import too_few_draws
from conformance.oracle.expect.record import spoilt_step
from conformance.spec import PRECISIONS, Case
from conformance.spec.record import Record, Trace
from conformance.spec.wiring import ends_in_product

TF32 = "tf32"  # the name of a precision, and of the mode that turns it on for float32 cases


def doubts_of(run: WhatIf, mode: str, conventions: Sequence[Fault]) -> Iterator[str]:
    results = (step.result for trace in run.record for step in trace.steps)
    yield from (result.evidence or "the mode was not engaged" for result in results if not result.engaged)
    is_wide = run.record[0].steps[0].result.output.dtype.name != PRECISIONS[run.case.precision].output
    shows_no_dtype = is_wide and not ends_in_product(run.case.model)
    narrowing = "TF32" if TF32 in (mode, run.case.precision) else "autocast" if shows_no_dtype else ""
    if narrowing and all(c.ok for c in _in_float32(run).judged(conventions).comparisons):
        yield f"{narrowing} was not engaged: the step is right to within float32's rounding"


def evidence_of(case: Case, record: Record) -> str:
    results = [step.result for trace in record for step in trace.steps]
    narrowed = results[0].products and f"judged with products in {results[0].products}, as the settings allow"
    weak = ", ".join(too_few_draws(case))
    unexamined = weak and f"too few draws to show that the masks of {weak} change from step to step"
    spoilt = spoilt_step(case, record)
    cut = spoilt and f"judged up to step {spoilt}, whose overflow reached the weights"
    fullest = max((result.evidence for result in results), key=len)
    return "; ".join(str(part) for part in (fullest, narrowed, unexamined, cut) if part)


def _in_float32(run: WhatIf) -> WhatIf:
    """The first step, with no allowance for TF32. A flag does not show that any kernel obeyed it."""
    record = tuple(
        Trace(trace.initial, (replace(trace.steps[0], result=replace(trace.steps[0].result, products=None)),))
        for trace in run.record
    )
    inputs = replace(run.inputs, batches=run.inputs.batches[:1])
    return WhatIf(msgspec.structs.replace(run.case, precision="float32"), inputs, record)
