"""What the oracle expects of one step, and how far rounding may move that."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.backward import ForwardBackward, backward, total
from conformance.oracle.expect.ensemble import Estimate, spread
from conformance.oracle.expect.structure import named_state
from conformance.oracle.tables import looked_up
from conformance.oracle.tensor import Tensor, constant
from conformance.oracle.update import scales_exactly, update
from conformance.spec import PRECISIONS, Arrays, Batch, Case, State, StepResult, sparse_params
from conformance.spec.inputs import Inputs
from conformance.spec.record import flatten_slots, prefixed

K = TypeVar("K", bound=Hashable)


class Key(NamedTuple):
    shard: int
    stage: str
    tensor: str


@dataclass(frozen=True)
class StepStart:
    """All that the forward and backward passes depend on."""

    case: Case
    states: Sequence[State]  # one per data-parallel shard
    batch: Batch
    products: str | None = None  # the narrower format that the backend says its float32 products may use

    def estimate(
        self, run: Callable[[Arithmetic], dict[K, Tensor]], params: Arrays, *, bounded: bool
    ) -> dict[K, Estimate]:
        elements = math.prod(self.case.data.shape) + sum(x.size for x in params.values())
        precision = PRECISIONS[self.case.precision]
        return spread(precision, elements, run, bounded=bounded, products=self.products, lazily=True)

    def forward_backward(self, arithmetic: Arithmetic) -> list[ForwardBackward]:
        return backward(self.case, self.states, self.batch, arithmetic)


def expect_forward_backward(start: StepStart, *, end_to_end: bool, bounded: bool) -> dict[Key, Estimate]:
    def run(arithmetic: Arithmetic) -> dict[Key, Tensor]:
        shards = start.forward_backward(arithmetic)
        expected: dict[Key, Tensor] = {}
        for shard, seen in enumerate(shards):
            stages = {
                "forward": {"loss": seen.loss, "output": seen.output},
                "gradient": prefixed("input_grad", seen.input_grads) | prefixed("grad", seen.grads),
                "buffers": prefixed("buffer", seen.buffers),
                "reference": _whole_step(start, shards) if end_to_end else {},
            }
            expected |= {
                Key(shard, stage, name): x for stage, named in stages.items() for name, x in named.items()
            }
        return expected

    return start.estimate(run, start.states[0].params, bounded=bounded)


def expect_update(
    start: StepStart, rank: int, state: State, result: StepResult, usable: dict[str, bool], *, bounded: bool
) -> dict[str, Estimate]:
    """The update, replayed on the backend's own gradients. `usable` names all that are due.

    Where the backend's is hidden or unusable, the oracle's stands in, so that update is judged end to end.
    """
    case = start.case

    def our_grads(arithmetic: Arithmetic) -> dict[str, Tensor]:
        return start.forward_backward(arithmetic)[result.shard[0]].grads

    # An optimizer sums a sparse gradient's terms anew, and they may cancel. So it rounds as ours does.
    sparse = [name for name in sparse_params(case.model) if bounded and usable.get(name)]
    is_sum = {name: looked_up(case.model, name, start.batch) > 1 for name in sparse}
    with np.errstate(all="ignore"):
        exact = our_grads(Arithmetic()) if sparse else {}

    def run(arithmetic: Arithmetic) -> dict[str, Tensor]:
        ours = our_grads(arithmetic) if sparse or not all(usable.values()) else {}
        grads = {
            name: constant(result.grads[name], arithmetic) if ok else ours[name]
            for name, ok in usable.items()
        }
        for name in sparse:
            rounding = np.nan_to_num(ours[name].value - exact[name].value) * is_sum[name]
            grads[name] = Tensor(grads[name].value + rounding, arithmetic)
        new = update(case, state, grads, start.batch, arithmetic, rank)
        expected = {name: constant(x, arithmetic) for name, x in named_state(case, State({})).items()}
        expected |= prefixed("param", new.params) | flatten_slots(new.slots)
        expected |= prefixed("average", new.averages)
        expected |= {f"counter/{name}": constant(x, arithmetic) for name, x in new.counters.items()}
        if not scales_exactly(new.counters):
            expected["counter/loss_scale"] = constant(new.counters["loss_scale"], arithmetic.for_update()) * 1
        points = (
            ("handed_grad", result.handed_grads, new.handed_grads),
            ("left_grad", result.left_grads, new.left_grads),
        )
        for point, reported, due in points:
            if reported is not None:
                expected |= prefixed(point, {name: g for name, g in due.items() if usable.get(name)})
        return expected

    return start.estimate(run, state.params, bounded=bounded)


@np.errstate(all="ignore")
def first_step(case: Case, inputs: Inputs) -> Arrays:
    """What a reference stores: the loss and the updated weights of the first step, in float64."""
    start = StepStart(case, [inputs.state], inputs.batches[0])
    return {name: x.numpy() for name, x in _whole_step(start, start.forward_backward(Arithmetic())).items()}


def _whole_step(start: StepStart, shards: list[ForwardBackward]) -> dict[str, Tensor]:
    new = update(start.case, start.states[0], shards[0].grads, start.batch, shards[0].loss.arithmetic)
    return {"loss": total([seen.loss for seen in shards])} | prefixed("param", new.params)
