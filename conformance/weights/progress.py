"""What a run's steps left as it was built. A resume cannot show that such a part is saved."""

import re

from conformance.weights.contents import some
from conformance.weights.run_state import RunState

# The layouts of PyTorch's state dicts.
_SCHEDULER = re.compile(r"((?:(?!\b_schedulers\.).)*)\.last_epoch")  # one within another may wait its turn
_OPTIMIZER_WITH_SLOTS = re.compile(r"(.*)\.param_groups\.0\.(betas\.1|momentum)")
_ADVICE = "raise steps, or start the run so that it does"


def why_untested(built: RunState, saved: RunState, last: RunState) -> str:
    """Nothing, if the steps before the save and those after it trained the run."""
    tensors = {name: value for name, value in saved.items() if value.can_train}
    moved = {value.part for name, value in tensors.items() if value not in (built.get(name), last.get(name))}
    if not moved:
        return "the steps changed no tensor; step must update the run in place"
    if idle := _never_stepped(built, saved):
        return f"{some(idle)} took no step before the save; {_ADVICE}"
    if moved <= {"buffers", "attributes"} and any(value.part == "parameters" for value in tensors.values()):
        return f"no optimizer moved a parameter before the save and after it; {_ADVICE}"
    return ""


def _never_stepped(built: RunState, saved: RunState) -> list[str]:
    slots = [name for name, value in saved.items() if value.can_train and value.part == "optimizer"]
    idle = []
    for name, value in saved.items():
        if value.part == "scheduler" and (match := _SCHEDULER.fullmatch(name)) and value == built.get(name):
            idle.append(match[1])
        if (match := _OPTIMIZER_WITH_SLOTS.fullmatch(name)) and value.fingerprint:
            idle += [] if any(slot.startswith(f"{match[1]}.") for slot in slots) else [match[1]]
    # Optax, NNX and Keras make their slots at once.
    is_still = all(value == built.get(name) for name, value in saved.items() if value.part == "optimizer")
    return idle or (["the optimizer"] if is_still and any(not saved[name].shown for name in slots) else [])
