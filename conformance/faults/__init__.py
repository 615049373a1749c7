"""Named, known ways for a step to differ: planted by the audit, fitted by diagnosis, declared as conventions."""

from conformance.errors import unknown
from conformance.faults import distributed, layers, loop, losses, optimizers
from conformance.faults.fault import Fault

FAULTS = {
    fault.name: fault for table in (layers, losses, optimizers, loop, distributed) for fault in table.FAULTS
}


def fault_named(name: str) -> Fault:
    if name not in FAULTS:
        raise unknown("fault", name, FAULTS)
    return FAULTS[name]
