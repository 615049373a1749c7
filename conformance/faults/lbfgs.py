"""Faults of L-BFGS."""

from conformance.faults.fault import Fault
from conformance.oracle import lbfgs as rules
from conformance.oracle.lbfgs import Pairs
from conformance.oracle.ops import norm, where
from conformance.oracle.tensor import Tensor


def _newest_dropped(pairs: Pairs, s: Tensor, y: Tensor) -> Pairs:
    is_full = abs(pairs[0][0]).sum() > 0
    both = zip(pairs, rules.remembered.original(pairs, s, y), strict=True)
    return [(where(is_full, old[0], new[0]), where(is_full, old[1], new[1])) for old, new in both]


FAULTS = {
    "lbfgs-first-step-by-l2-norm": Fault(
        "L-BFGS divides its first step by the gradient's L2 norm, and not its L1 norm (as in Optax)",
        {rules.first_length: norm},
    ),
    "lbfgs-first-step-unscaled": Fault(
        "L-BFGS's first step is the whole gradient times the rate",
        {rules.first_length: lambda g: g.lift(1.0)},
    ),
    "lbfgs-keeps-every-pair": Fault(
        "L-BFGS remembers a pair even if its curvature is not positive (as in Optax)",
        {rules.remembered: lambda pairs, s, y: [*pairs[1:], (s, y)]},
    ),
    "lbfgs-history-stops-when-full": Fault(
        "once its history is full, L-BFGS takes in no new pair", {rules.remembered: _newest_dropped}
    ),
    "lbfgs-never-stalls": Fault(
        "L-BFGS steps however small the gradient or the slope is, and even uphill (as in Optax)",
        {rules.is_negligible: lambda x, _: x < -float("inf")},
    ),
    "lbfgs-identity-unscaled": Fault(
        "L-BFGS starts its recursion from the identity, with no scale",
        {rules.initial_scale: lambda s, _: s.lift(1.0)},
    ),
    "lbfgs-history-out-of-order": Fault(
        "L-BFGS's recursion takes its older pairs in the wrong order",
        {
            rules.inverse_hessian_times: lambda pairs, q: rules.inverse_hessian_times.original(
                [*reversed(pairs[:-1]), pairs[-1]], q
            )
        },
    ),
}
