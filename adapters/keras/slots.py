"""Where, and in which unit, Keras's optimizers keep the spec's slots."""

import numpy as np

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Array, Case

from ..lacking import row_for
from .optim import Optimizer
from .places import Place, Variable, to_numpy

_MOMENTS = {"exp_avg": "momentum", "exp_avg_sq": "velocity", "max_exp_avg_sq": "velocity_hat"}

# For each optimizer, what follows the weight's path in the name of each slot's variable.
_NAMES: dict[type, dict[str, str]] = {
    spec.SGD: {"momentum_buffer": "momentum"},
    spec.Muon: {"momentum_buffer": "momentum"},
    spec.Adamax: {"exp_avg": "momentum", "exp_inf": "norm"},
    spec.Adagrad: {"sum": "accumulator"},
    spec.Adadelta: {"square_avg": "accumulated_grad", "acc_delta": "accumulated_delta_var"},
    spec.RMSprop: {"square_avg": "velocity", "grad_avg": "average_gradient", "momentum_buffer": "momentum"},
    spec.Adafactor: dict.fromkeys(("variance", "row_var", "col_var"), "velocity"),
} | dict.fromkeys((spec.Adam, spec.AdamW, spec.NAdam, spec.LAMB, spec.Lion), _MOMENTS)

# Adafactor's factors, of a transposed weight, have no names of their own. They stand ahead of its velocity.
_AHEAD = {"row_var": 1, "col_var": 2}


class Count:
    """One count serves all of an optimizer's parameters, and its schedule."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def read(self) -> Array:
        return to_numpy(self.optimizer.iterations)

    def write(self, done: Array) -> None:
        (calls,) = (variable for variable in self.optimizer.variables if variable.name == "iteration")
        calls.assign(int(done) * (self.optimizer.gradient_accumulation_steps or 1))


class Held:
    """A slot whose variable holds `unit` times the spec's value."""

    def __init__(self, place: Place, unit: float = 1.0) -> None:
        self.place, self.unit = place, unit
        self.given: Array | None = None

    def read(self) -> Array:
        found = to_numpy(self.place.variable)
        # Rounding makes a change of unit many-to-one. Of the values that fit, prefer the one that was given.
        if self.given is not None and np.array_equal(found, self._stored(self.given)):
            return self.given.copy()
        return np.asarray(self.place.from_keras(found).astype(np.float64) / self.unit).astype(found.dtype)

    def write(self, value: Array) -> None:
        self.given = value.copy()
        self.place.variable.assign(self._stored(value))

    def _stored(self, value: Array) -> Array:
        return np.asarray(self.place.to_keras(value).astype(np.float64) * self.unit).astype(value.dtype)


def find_slots(case: Case, param: str, place: Place, optimizer: Optimizer) -> dict[str, Count | Held]:
    o, variables = case.optimizer_for(param), optimizer.variables

    def variable(slot: str) -> Variable:
        if slot == "mu_product":  # it has no name either
            return variables[-1]
        name = f"{place.variable.path.replace('/', '_')}_{row_for(o, _NAMES)[slot]}"
        (index,) = (index for index, each in enumerate(variables) if each.name == name)
        return variables[index - _AHEAD.get(slot, 0)]

    if isinstance(o, spec.Adafactor) and len(place.variable.shape) > 1 and not place.is_transposed_matrix():
        raise Unsupported(f"Keras's Adafactor factors other axes of {param}, so it has other slots")
    found: dict[str, Count | Held] = {}
    for name, slot in o.slots(place.shape).items():
        if name == "step":
            found[name] = Count(optimizer)
        elif slot.shape is None:
            found[name] = Held(place.like(variable(name)), _unit(case, o) if name == "momentum_buffer" else 1)
        else:
            found[name] = Held(Place(variable(name), slot.shape, np.ravel))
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
