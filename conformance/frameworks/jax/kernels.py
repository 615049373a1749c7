"""Judges each primitive against itself in float64, on the inputs that it really got."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from conformance.frameworks.jax.formats import arithmetic_unit
from conformance.frameworks.jax.graph import Node, is_real, line_of
from conformance.frameworks.jax.noise import Noise, sum_error
from conformance.frameworks.jax.operations import COPIES, compute, on_one_device, widened
from conformance.judge import judge
from conformance.judge.norms import Length
from conformance.results.finding import Finding, Place, stated
from conformance.spec.precision import SINGLE
from conformance.tensors.arrays import real_tensor

_NUDGES = 4


class Replaying:
    """Once for each primitive, shape and dtype. A `doubtful` row was not replayed."""

    def __init__(self, findings: list[Finding], forward: set[Node]) -> None:
        self._findings, self._forward = findings, forward
        self._seen: set[Hashable] = set()

    def __call__(self, node: Node, value: Any, inputs: Sequence[Any]) -> Any:
        is_kernel = node.primitive and node.op not in COPIES and node.op != "reduce_precision"
        if is_kernel and node.is_real and any(is_real(each.dtype) for each in inputs):
            key = (node.op, *node.params.items(), *((each.shape, each.dtype) for each in inputs))
            if key not in self._seen:
                self._seen.add(key)
                self._findings += self._judged(node, value, inputs)
        return value

    def _judged(self, node: Node, value: Any, inputs: Sequence[Any]) -> list[Finding]:
        operands = ", ".join(f"{each.dtype}{list(each.shape)}" for each in inputs[:3])
        at = Place("forward" if node in self._forward else "gradient", f"{node.op}({operands})")

        def again(seed: int | None = None) -> list[Any]:
            with on_one_device(wide=True):
                wide = list(map(widened, inputs))
                for index, each in enumerate(node.inputs):
                    if seed and each.is_real and each.size:
                        noise = Noise(seed * len(inputs) + index)
                        wide[index] = noise.perturbed(np.asarray(wide[index]), each, each.unit, 0.0)
                return list(map(np.asarray, jax.tree.leaves(compute(node, wide, wide=True))))

        observed = list(map(np.asarray, jax.tree.leaves(value)))
        try:
            found = _worst(node, inputs, observed, exact := again(), [], at)
            if not all(each.ok for each in found):  # the costly part of the spread, where terms cancel
                at = at._replace(tensor=f"{at.tensor} at {line_of(node)}")
                found = _worst(node, inputs, observed, exact, [again(x + 1) for x in range(_NUDGES)], at)
        except Exception as error:  # whatever it was, the user's own step did not meet it
            return [stated(at.stage, at.tensor, "doubtful", str(error).partition("\n")[0])]
        return found


def _worst(
    node: Node, inputs: Sequence[Any], observed: list[Any], exact: list[Any], others: list[Any], at: Place
) -> list[Finding]:
    found = []
    for index, (got, due) in enumerate(zip(observed, exact, strict=True)):
        if is_real(got.dtype) and got.size:
            info, of_sum = jax.numpy.finfo(got.dtype), sum_error(node, inputs, got)
            is_due = np.abs(due) < float(info.max) / 2  # neither a mask nor an overflow
            apart = [float(np.linalg.norm((each[index] - due)[is_due])) for each in others]
            stored = max(each.unit for each in node.inputs)
            read = max(stored, arithmetic_unit(node)) if node.unit == SINGLE else stored  # as in TF32
            gain = (read + of_sum) / stored
            sigma = gain * math.hypot(*apart) / math.sqrt(len(apart) or 1)
            sigma += (arithmetic_unit(node) + of_sum) * float(np.linalg.norm(due[is_due]))
            sigma += float(info.tiny) * math.sqrt(got.size)  # XLA flushes what underflows
            pair = real_tensor(at.tensor, got[is_due]), real_tensor(at.tensor, due[is_due])
            found.append(judge(*pair, Length(sigma), at).finding())
    return sorted(found, key=lambda each: -(each.score or 0))[:1]
