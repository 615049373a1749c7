"""Shows taped steps to a witness, as if it had watched them."""

from collections.abc import Mapping, Sequence

from conformance.frameworks.history import Event, History, Witness
from conformance.frameworks.jax import carried
from conformance.frameworks.jax.finite import is_finite, keeps_weights_finite
from conformance.frameworks.jax.graph import Node
from conformance.frameworks.jax.replay import arrays
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.jax.updates import Updating
from conformance.tensors.arrays import real_tensor
from conformance.tensors.tensor import Tensors


def show(steps: Sequence[Taken], witness: Witness, norm: float | None) -> History:
    """With a `norm`, the gradients are scaled to it before they are clipped."""
    history = History(is_gathering=steps[0].is_gathering)
    gradients = {name: each for taken in steps for name, each in taken.gradients.items()}

    def weights(state: Mapping[str, Node]) -> Tensors:
        values = arrays(state[name] for name in gradients)
        return {name: real_tensor(name, each.single(values[state[name]])) for name, each in gradients.items()}

    witness.between_steps(0, weights(steps[0].before), {})
    for number, taken in enumerate(steps, start=1):
        values = arrays([*taken.results, *(each.node for each in taken.gradients.values())])
        history.losses.append(taken.returned_in(values))
        after = weights(taken.after)
        for at, loss in enumerate(taken.losses, start=1):
            name, passes = f"optimizer {at}" if len(taken.losses) > 1 else "optimizer", (len(history.events),)
            history.events.append(Event("backward", number, loss.params, passes=passes))
            history.events.append(Event("update", number, loss.params, name, passes=passes))
            updating = Updating(taken, loss, values)
            overflows = not is_finite([values[taken.gradients[each].node] for each in loss.params])
            if not (overflows and keeps_weights_finite(taken)):
                witness.before_update(update := updating.update(name, number, norm))
                witness.after_update({each: after[each] for each in update.weights}, is_wrapper=False)
            if taken is steps[-1] and not norm:  # by then a warm-up has begun
                history.chains |= updating.chains()
                history.climbing += updating.climbing()
        witness.between_steps(number, after, {})
    if not norm:
        history.dropped, history.apart = carried.dropped(steps), list(carried.apart(steps[0]))
        history.repeated_draws = carried.repeated_draws(*steps[:2])
    return history
