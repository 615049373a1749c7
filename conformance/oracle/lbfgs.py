"""One iteration of L-BFGS. Its weight, gradient and slots are those of all parameters, as one vector."""

from conformance import spec
from conformance.oracle.formula import formula
from conformance.oracle.ops import concat, largest, minimum, rounded, where
from conformance.oracle.optimizers import Memory, Updated
from conformance.oracle.tensor import Tensor

Pairs = list[tuple[Tensor, Tensor]]  # a move, and the change of the gradient. The newest is last


def lbfgs(o: spec.LBFGS, w: Tensor, g: Tensor, memory: Memory) -> Updated:
    pairs = list(zip(_rows(memory["moves"]), _rows(memory["grad_changes"]), strict=True))
    rate = w.lift(o.lr)
    if memory.t == 1:
        direction, rate = -g, rate * minimum(1 / first_length(g), 1)
    else:
        pairs = remembered(pairs, memory["prev_move"], g - memory["prev_grad"])
        direction = -inverse_hessian_times(pairs, g)
    moved = w + rate * direction
    moves, changes = (concat([x.reshape(1, *w.shape) for x in rows], 0) for rows in zip(*pairs, strict=True))
    # A framework may keep the last weight, and then knows the move only to within that weight's rounding.
    slots = {"prev_grad": g, "prev_move": moved - w, "moves": moves, "grad_changes": changes}
    slots["step"] = w.lift(memory.t)
    has_converged = is_negligible(largest(abs(g).reshape(-1), 0).reshape(), 1e-7)
    moved = where(is_negligible(-_dot(g, direction), 1e-9), w, moved)
    return where(has_converged, w, moved), {k: where(has_converged, memory[k], x) for k, x in slots.items()}


def _rows(x: Tensor) -> list[Tensor]:
    return [x.derive(x.value[:, index, ...]) for index in range(x.shape[0])]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    terms = a * b
    total = terms.derive(a.arithmetic.cancelled(terms.sum().value, abs(terms).sum().value))
    return rounded(total, a.size)


@formula
def first_length(g: Tensor) -> Tensor:
    return rounded(abs(g).sum(), g.size)


@formula
def is_negligible(x: Tensor, tolerance: float) -> Tensor:
    return x < tolerance


@formula
def remembered(pairs: Pairs, s: Tensor, y: Tensor) -> Pairs:
    """A pair of too little curvature is left out. Any other pushes out the oldest."""
    fits = _dot(s, y) > 1e-10
    shifted = zip([*pairs[1:], (s, y)], pairs, strict=True)
    return [(where(fits, new[0], old[0]), where(fits, new[1], old[1])) for new, old in shifted]


@formula
def inverse_hessian_times(pairs: Pairs, q: Tensor) -> Tensor:
    """The two-loop recursion."""
    way_back = []
    for s, y in reversed(pairs):
        curvature = _dot(s, y)
        rho = rounded(where(abs(curvature) > 0, 1 / curvature, 0))  # an empty row does nothing
        alpha = rho * _dot(s, q)
        q = q - alpha * y
        way_back.append((s, y, rho, alpha))
    r = initial_scale(*pairs[-1]) * q
    for s, y, rho, alpha in reversed(way_back):
        r = r + (alpha - rho * _dot(y, r)) * s
    return r


@formula
def initial_scale(s: Tensor, y: Tensor) -> Tensor:
    square = _dot(y, y)
    return where(square > 0, _dot(s, y) / square, 1)
