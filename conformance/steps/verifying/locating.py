"""Finds the operation at which a gradient goes wrong."""

from dataclasses import replace

from conformance.frameworks.trial import Call, CannotRun, Shift, Trial
from conformance.results.finding import Finding
from conformance.results.text import some
from conformance.steps.verifying.bench import Bench, wrong
from conformance.steps.verifying.slopes import Loss, Slope, judged, slope_of, trial_for

_FAINT, _LARGE_MOVE = 256, 2e-5
_MOVES_DATA = ("view", "reshape", "flatten", "contiguous", "transpose", "permute", "to", "__getitem__")


def culprits(bench: Bench, loss: Loss, shift: Shift, slope: Slope) -> tuple[str, list[Call]]:
    """A parameter whose gradient is wrong, the calls that may be why, and their like in other modules.

    Errors add up, so halving the direction leads to one parameter. Of all that is computed from it, the last
    value with a wrong gradient is an input of the faulty call, and halving finds that too.
    """
    names = [name for name in bench.runner.params if name in shift.params]
    error = slope.error
    if abs(error) < _FAINT * slope.rounding:  # its parts would drown at this size
        shift = shift._replace(size=_LARGE_MOVE)
    while len(names) > 1:
        first, second = names[: len(names) // 2], names[len(names) // 2 :]
        own = slope_of(bench, loss, shift._replace(params=frozenset(first))).error
        names, error = (first, own) if abs(own) >= abs(error - own) else (second, error - own)
    shift = shift._replace(params=frozenset(names))

    trial = replace(trial_for(bench, loss, traced=True), shift=shift)
    if (known := bench.runner.suspects(trial, error)) is not None:
        return names[0], known

    def is_wrong(first_call: int) -> bool:
        found = slope_of(bench, loss, shift._replace(first_call=first_call), traced=True)
        return not judged(found.predicted, found.measured, found.rounding + abs(error) / 1e4).ok

    try:
        calls = bench.run(trial_for(bench, loss, traced=True)).calls
        last_wrong, first_right = -1, max(bench.runner.gathered(len(calls)))
        while first_right - last_wrong > 1:
            middle = (last_wrong + first_right) // 2
            last_wrong, first_right = (middle, first_right) if is_wrong(middle) else (last_wrong, middle)
    except CannotRun:
        return names[0], []
    users = [call for call in calls if (names[0] if last_wrong < 0 else last_wrong) in call.inputs]
    # What reads a value for a log is a cut too, but comes after the one that matters.
    odd = [x for x in users if x.kind in ("custom", "hook")] or [x for x in users if x.kind][:1]
    # A gradient that is taken as a value depends on all that came before, and is an input of nothing.
    odd = odd or [call for call in calls[last_wrong + 1 :] if call.kind == "grad"]
    found = odd or ([] if last_wrong < 0 else _computing(users))
    places = {(call.op, call.line) for call in odd}
    alike = [call for call in calls if (call.op, call.line) in places and call.module]
    return names[0], list(dict.fromkeys(found + alike))


def suspects(bench: Bench, rows: list[Finding]) -> str:
    """With the loss right, the calls between the last wrong gradient and the next right one."""
    names = {row.tensor for row in wrong(rows) if row.stage == "gradient"}
    if not names or any(row.stage == "forward" for row in wrong(rows)):
        return ""
    try:
        calls = bench.run(Trial(traced=True, checkpointed=False)).calls
    except CannotRun:
        calls = []
    using = [(at, x) for at, call in enumerate(calls) for x in call.inputs if x in bench.eager.grads]
    start = max((at for at, name in using if name in names), default=len(calls))
    stop = min((at for at, _ in using if at > start), default=len(calls))
    between = _computing(
        [call for call in calls[start + 1 : stop] if call.kind != "cut"] or calls[start : start + 1]
    )
    between = [call for call in between if call.kind == "custom"] or between
    return f" for {some(sorted(names))}" + (
        f"; suspect the backward of {some(map(str, between))}" if between else ""
    )


def _computing(calls: list[Call]) -> list[Call]:
    return [call for call in calls if call.op not in _MOVES_DATA] or calls
