"""What a run's steps left as it was built. A resume alone cannot show that such a part is saved."""

import re
from collections.abc import Callable
from typing import Any

from conformance import frameworks
from conformance.frameworks.resumable import View
from conformance.results.text import some
from conformance.tensors.arrays import is_instance
from conformance.weights.resume.run_state import RunState
from conformance.weights.resume.run_tree import run_leaves

# The layouts of PyTorch's state dicts. A scheduler within another may be waiting for its turn.
_SCHEDULER = re.compile(r"((?:(?!\b_schedulers\.).)*)\.last_epoch")
_OPTIMIZER_WITH_SLOTS = re.compile(r"(.*)\.param_groups\.0\.(betas\.1|momentum)")
_ADVICE = "raise steps, or start the run so that it does"


def why_untested(built: RunState, saved: RunState, last: RunState, schedulers: list[str]) -> str:
    """Nothing, if the steps trained the run. `schedulers` took no step, and no load was seen to set them."""
    tensors = {name: value for name, value in saved.items() if value.can_train}
    moved = {value.part for name, value in tensors.items() if value not in (built.get(name), last.get(name))}
    if not moved:
        return "the steps changed no tensor; step must update the run in place"
    if idle := _idle_optimizers(built, saved):
        return f"{some(idle)} took no step before the save; {_ADVICE}"
    if moved <= {"buffers", "attributes"} and any(value.part == "parameters" for value in tensors.values()):
        return f"no optimizer moved a parameter before the save and after it; {_ADVICE}"
    if schedulers:
        return f"{some(schedulers)} took no step before the save, and load may forget it; {_ADVICE}"
    return ""


def idle_schedulers(built: RunState, saved: RunState) -> list[str]:
    still = (name for name, value in saved.items() if value.part == "scheduler" and value == built.get(name))
    return [match[1] for name in still if (match := _SCHEDULER.fullmatch(name))]


def not_put_back(
    schedulers: list[str], run: object, load: Callable[[], object], saved: RunState
) -> list[str]:
    """Moves the schedulers of a new run on by one epoch, and gives those that `load` does not move back."""
    moved = _schedulers_of(run)
    for scheduler in moved.values():
        frameworks.torch.training.add_epoch(scheduler)
    load()
    kept = _schedulers_of(run)

    def is_back(name: str) -> bool:
        # One that `load` makes anew is at the start too, whether it was saved or not.
        is_same = name in moved and kept.get(name) is moved[name]
        return (
            is_same
            and frameworks.torch.training.epoch_of(kept[name]) == saved[f"{name}.last_epoch"].fingerprint
        )

    return [name for name in schedulers if not is_back(name)]


def _schedulers_of(run: object) -> dict[str, Any]:
    return {
        match[1]: leaf.owner
        for leaf, _ in run_leaves(View(run))
        if (match := _SCHEDULER.fullmatch(leaf.name))
        and (
            is_instance(leaf.owner, "torch.optim.lr_scheduler", "LRScheduler")
            or is_instance(leaf.owner, "accelerate.scheduler", "AcceleratedScheduler")
        )
        and frameworks.torch.training.epoch_of(leaf.owner) is not None
    }


def _idle_optimizers(built: RunState, saved: RunState) -> list[str]:
    state = {name: value for name, value in saved.items() if value.part == "optimizer"}
    slots = [name for name, value in state.items() if value.can_train]
    # PyTorch makes its slots at the first step. Optax, NNX and Keras make theirs at once.
    matches = (_OPTIMIZER_WITH_SLOTS.fullmatch(name) for name, value in state.items() if value.fingerprint)
    idle = [each[1] for each in matches if each and not any(slot.startswith(f"{each[1]}.") for slot in slots)]
    is_still = all(value == built.get(name) for name, value in state.items())
    return idle or (["the optimizer"] if is_still and any(not state[name].shown for name in slots) else [])
