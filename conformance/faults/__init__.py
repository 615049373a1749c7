"""Named, known ways for a step to differ, for the audit, for diagnosis and as conventions."""

from dataclasses import replace

from conformance.errors import unknown
from conformance.faults import (
    chunks,
    distributed,
    dropout,
    fp8,
    graphs,
    layers,
    loop,
    losses,
    operations,
    optimizers,
)
from conformance.faults.fault import Fault

_TABLES = (
    layers.FAULTS
    | graphs.FAULTS
    | dropout.FAULTS
    | operations.FAULTS
    | fp8.FAULTS
    | losses.FAULTS
    | chunks.FAULTS
    | optimizers.FAULTS
    | loop.FAULTS
    | distributed.FAULTS
)
FAULTS = {name: replace(fault, name=name) for name, fault in _TABLES.items()}


def fault_named(name: str) -> Fault:
    if name not in FAULTS:
        raise unknown("fault", name, FAULTS)
    return FAULTS[name]
