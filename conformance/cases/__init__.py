"""The shared cases."""

import math
from functools import cache

from conformance.cases import bags, graphs, kernels, layers, loop, models, operations, optimizers, precision
from conformance.spec import Case


@cache
def catalogue() -> dict[str, Case]:
    tables = optimizers, layers, bags, loop, precision, models, kernels, graphs, operations
    cases = [case for table in tables for case in table.cases()]
    named = {case.name: case for case in cases}
    assert len(named) == len(cases), "two cases share a name"
    return named


def is_small(case: Case) -> bool:
    return math.prod(case.data.shape) < 5000 and case.kernel == "any"
