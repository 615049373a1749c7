"""The checks that need no arithmetic: names, shapes, dtypes, the device, and replicas."""

from collections.abc import Iterable, Iterator

import numpy as np

from conformance.oracle.expect.masks import malformed_masks
from conformance.oracle.update import kept_slots, slots_in_use
from conformance.results.finding import Finding
from conformance.spec import PRECISIONS, Arrays, Case, State, StepResult
from conformance.spec.precision import numpy_dtype
from conformance.spec.record import Record, flatten_slots, prefixed
from conformance.spec.wiring import ends_in_product

_OPTIONAL = ".num_batches_tracked"  # only PyTorch counts batches


def named_state(case: Case, state: State) -> Arrays:
    """Every tensor of a state under its name in findings, with absent slots at their fresh values."""
    dtype = numpy_dtype(PRECISIONS[case.precision].weights)
    held, named = flatten_slots(slots_in_use(case, state)), {}
    for param, shape in case.trainable().items():
        for name, slot in flatten_slots({param: kept_slots(case.optimizer_for(param), shape)}).items():
            own = shape if slot.shape is None else slot.shape
            named[name] = held[name] if name in held else np.full(own, slot.fresh, dtype)
    named |= held
    named |= prefixed("param", state.params) | prefixed("buffer", state.buffers)
    named |= prefixed("average", state.averages)
    return {name: np.asarray(x) for name, x in (named | prefixed("counter", state.counters)).items()}


def is_optional(tensor: str) -> bool:
    return tensor.endswith(_OPTIONAL)


def malformed(case: Case, state: State, given: State) -> Iterator[tuple[str, str]]:
    """(tensor, problem) for all that keeps a state from being the start of a step."""
    return _misfits(named_state(case, state), named_state(case, given))


def _misfits(found: Arrays, wanted: Arrays) -> Iterator[tuple[str, str]]:
    for name in sorted(found.keys() - wanted.keys()):
        yield name, "is not part of the case"
    for name, x in wanted.items():
        if name not in found:
            if not is_optional(name):
                yield name, "missing"
        elif found[name].shape != x.shape:
            yield name, f"has shape {found[name].shape}, should be {x.shape}"


def misplaced(case: Case, state: State, result: StepResult, device: str) -> Iterator[tuple[str, str]]:
    """(tensor, problem) for all that is not in the precision, or on the device, that the run claims."""
    precision = PRECISIONS[case.precision]
    for name, x in state.params.items():
        if x.dtype.name != precision.weights:
            yield f"param/{name}", f"is {x.dtype.name}, should be {precision.weights}"
    may_stay_wide = result.output.dtype.name == precision.weights and not ends_in_product(case.model)
    if result.output.dtype.name != precision.output and not may_stay_wide:
        yield "output", f"is {result.output.dtype.name}, should be {precision.output}"
    if device not in (result.device, result.device.partition(":")[0]):
        yield "device", f"the tensors were on {result.device}, not on {device}"


def structural_findings(case: Case, given: State, record: Record, device: str) -> Iterator[Finding]:
    def findings(problems: Iterable[tuple[str, str]], step: int, rank: int) -> Iterator[Finding]:
        shown_rank = rank if len(record) > 1 else None
        for tensor, message in problems:
            yield Finding(stage="setup", tensor=tensor, ok=False, message=message, step=step, rank=shown_rank)

    wanted = named_state(case, given)
    for rank, trace in enumerate(record):
        yield from findings(_misfits(named_state(case, trace.initial), wanted), 0, rank)
        for number, step in enumerate(trace.steps, start=1):
            yield from findings(_misfits(named_state(case, step.state), wanted), number, rank)
            yield from findings(misplaced(case, step.state, step.result, device), number, rank)
            if step.resumed:
                yield from findings(_misfits(named_state(case, step.resumed), wanted), number + 1, rank)
    yield from malformed_masks(case, record)
    yield from _diverged_replicas(record)


def _diverged_replicas(record: Record) -> Iterator[Finding]:
    """Ranks that take the same rows each compute a gradient, with kernels that need not repeat their bits.

    From the step in which those differ, each replica is held to the bound alone.
    """
    shards = [trace.steps[0].result.shard for trace in record if trace.steps]
    redundant = len(set(shards)) < len(shards)
    for rank, trace in enumerate(record[1:], start=1):
        for number, (step, first) in enumerate(zip(trace.steps, record[0].steps, strict=True), start=1):
            if redundant and _differing(first.result.grads, step.result.grads):
                break
            for name in _differing(first.state.params, step.state.params):
                message = "differs from rank 0's replica"
                yield Finding(
                    stage="update", tensor=f"param/{name}", ok=False, message=message, step=number, rank=rank
                )


def _differing(first: Arrays, other: Arrays) -> list[str]:
    return [name for name, x in first.items() if name in other and x.tobytes() != other[name].tobytes()]
