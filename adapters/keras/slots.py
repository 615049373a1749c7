"""Where, and in which unit, Keras's optimizers keep the spec's slots."""

import numpy as np

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, Case

from ..units import Unit
from .optimizers import OPTIMIZERS, Optimizer
from .variables import MappedVariable, Variable, to_numpy

# Adafactor's factors, of a transposed weight, have no names of their own. They stand ahead of its velocity.
_AHEAD = {"row_var": 1, "col_var": 2}


class StepCount:
    """One count serves all of an optimizer's parameters, and its schedule."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def read(self) -> Array:
        return to_numpy(self.optimizer.iterations)

    def write(self, done: Array) -> None:
        (calls,) = (variable for variable in self.optimizer.variables if variable.name == "iteration")
        calls.assign(int(done) * (self.optimizer.gradient_accumulation_steps or 1))


class ScaledSlot:
    """A slot whose variable holds `unit` times the spec's value."""

    def __init__(self, mapped: MappedVariable, unit: float = 1.0) -> None:
        self.mapped, self.unit = mapped, Unit(unit)

    def read(self) -> Array:
        return self.unit.to_suite(self.mapped.from_keras(to_numpy(self.mapped.variable)))

    def write(self, value: Array) -> None:
        self.mapped.variable.assign(self.mapped.to_keras(self.unit.to_framework(value)))


Slots = dict[str, StepCount | ScaledSlot]


def find_slots(case: Case, param: str, mapped: MappedVariable, optimizer: Optimizer) -> Slots:
    o, variables = case.optimizer_for(param), optimizer.variables
    _, suffixes = OPTIMIZERS[type(o)]

    def variable(slot: str) -> Variable:
        if slot == "mu_product":  # it has no name either
            return variables[-1]
        name = f"{mapped.variable.path.replace('/', '_')}_{suffixes[slot]}"
        (index,) = (index for index, each in enumerate(variables) if each.name == name)
        return variables[index - _AHEAD.get(slot, 0)]

    if isinstance(o, spec.Adafactor) and len(mapped.variable.shape) > 1 and not mapped.is_transposed_matrix():
        raise Unsupported(f"Keras's Adafactor factors other axes of {param}, so it has other slots")
    found: Slots = {}
    for name, slot in o.slots(mapped.shape).items():
        if name == "step":
            found[name] = StepCount(optimizer)
        elif slot.shape is None:
            unit = _unit(case, o) if name == "momentum_buffer" else 1
            found[name] = ScaledSlot(mapped.like(variable(name)), unit)
        else:
            found[name] = ScaledSlot(MappedVariable(variable(name), slot.shape, np.ravel))
    return found


def _unit(case: Case, o: spec.Optimizer) -> float:
    """Keras's momentum holds the rate. A constant rate is only a unit, so the case's momentum is converted
    and the run stays comparable with other frameworks. Otherwise the slot is Keras's, by a convention."""
    if isinstance(o, spec.Muon):  # a decaying sum for a running mean; only its direction is used
        return 1 / (1 - o.momentum)
    rate = 1.0 if case.schedule or not o.lr else o.lr
    if not isinstance(o, spec.SGD):
        return rate
    # A fresh SGD's momentum has to be its gradient to the bit, which no conversion gives back.
    return -1.0 if "start.steps_done" in spec.features(case) else -rate
