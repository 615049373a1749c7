"""Named, known ways for a step to differ, for the audit, for diagnosis and as conventions."""

from conformance.errors import unknown
from conformance.faults import distributed, layers, loop, losses, optimizers
from conformance.faults.fault import Fault

FAULTS: dict[str, Fault] = {
    fault.name: fault for table in (layers, losses, optimizers, loop, distributed) for fault in table.FAULTS
}


def fault_named(name: str) -> Fault:
    if name not in FAULTS:
        raise unknown("fault", name, FAULTS)
    return FAULTS[name]
