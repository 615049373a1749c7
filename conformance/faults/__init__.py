"""Named, known ways for a step to differ, for the audit, for diagnosis and as conventions."""

from dataclasses import replace

from conformance.errors import unknown
from conformance.faults import (
    averages,
    chunks,
    distributed,
    dropout,
    fp8,
    graphs,
    layers,
    lbfgs,
    loop,
    losses,
    mixtures,
    operations,
    optimizers,
    sums,
)
from conformance.faults.fault import Fault

_OF_MODELS = layers, graphs, dropout, operations, sums, fp8, losses, chunks
_OF_LOOPS = optimizers, lbfgs, loop, mixtures, averages, distributed
FAULTS: dict[str, Fault] = {
    name: replace(x, name=name) for table in (*_OF_MODELS, *_OF_LOOPS) for name, x in table.FAULTS.items()
}


def fault_named(name: str) -> Fault:
    if name not in FAULTS:
        raise unknown("fault", name, FAULTS)
    return FAULTS[name]
