"""Cases that leave a mode nothing to do, by torch's design.

They are told from the case alone, so that a mode which should have engaged and did not stays inconclusive.
"""

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case, all_layers, param_shapes


def with_gradients(case: Case) -> set[str]:
    unused = tuple(layer for layer in all_layers(case.model) if isinstance(layer, spec.Unused))
    return case.trainable().keys() - param_shapes(unused).keys()


def require_gradients(case: Case) -> None:
    if not with_gradients(case):
        raise Unsupported("every parameter that trains is unused, so none gets a gradient")


def updates(case: Case) -> int:
    skipped = {each.step for each in case.injections if not each.after_unscaling}
    return case.steps - (len(skipped) if case.scaler or case.skip_nonfinite else 0)


def require_update(case: Case) -> None:
    require_gradients(case)
    if not updates(case):
        raise Unsupported("every step is skipped, so the optimizer never runs")


def with_sparse_gradients(case: Case) -> set[str]:
    return spec.sparse_params(case.model) & with_gradients(case)


def falls_back_to_loop(case: Case, *, has_slots: bool) -> bool:
    """With a sparse gradient, foreach serves only SGD's options, and its momentum only once it exists."""
    groups = {case.optimizer_for(name) for name in with_gradients(case)}
    sparse = {case.optimizer_for(name) for name in with_sparse_gradients(case)}
    return groups == sparse and not any(
        isinstance(o, spec.SGD) and ((o.momentum and has_slots) or o.nesterov or o.weight_decay or o.maximize)
        for o in groups
    )
