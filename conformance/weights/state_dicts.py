"""Finds the weights in a module, a pytree or a whole training checkpoint."""

import re
from collections.abc import Mapping

from conformance.errors import InputError
from conformance.spec.tensors import MAX_TENSORS
from conformance.weights.arrays import is_array, to_tensor
from conformance.weights.contents import Entries, Role, Weights, some
from conformance.weights.trees import is_module, leaves

_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
_TRAINING_STATE = re.compile(
    r"(^|_)(opt|optim\w*|sched\w*|scaler|amp|ema|rng|random|loss(es)?|metrics?|history|loops|callbacks"
    r"|args|config|hyper_parameters)(_|$)",
    re.IGNORECASE,
)


def from_tree(tree: object) -> Weights:
    model, left_out = _find_model(tree)
    tensors: Entries = {}
    roles: dict[str, Role] = {}
    opaque = []
    for name, value, role, transient, _ in leaves(model):
        if transient or value is None or isinstance(value, str | bytes | int | float):
            continue
        if not is_array(value):
            opaque.append(f"{name} ({type(value).__name__})".strip())
            continue
        if name in tensors:
            raise InputError(f"two tensors are named {name!r}")
        if len(tensors) == MAX_TENSORS:
            raise InputError(f"more than {MAX_TENSORS:,} tensors")
        tensors[name] = to_tensor(name, value)
        if role:
            roles[name] = role
    notes = {"left out as training state": left_out, "left out as not arrays": opaque}
    return Weights(tensors, roles, tuple(f"{why}: {some(names, 8)}" for why, names in notes.items() if names))


def _find_model(tree: object) -> tuple[object, list[str]]:
    """The model in `{"model": ..., "optimizer": ..., "epoch": 3}`, and the keys of arrays left behind.

    Anything else beside it may be weights too, and then both keep their keys as prefixes.
    """
    left_out: list[str] = []
    for _ in range(3):  # {"model": {"state_dict": ...}} occurs
        if not isinstance(tree, Mapping):
            break
        key = next((key for key in _MODEL_KEYS if _holds_model(tree.get(key))), None)
        if key is None:
            break
        beside = [other for other in tree if other != key and _holds_arrays(tree[other])]
        state = [other for other in beside if _is_training_state(str(other), tree[other])]
        left_out += map(str, state)
        if len(state) < len(beside):
            return {other: value for other, value in tree.items() if other not in state}, left_out
        tree = tree[key]
    return tree, left_out


def _holds_model(value: object) -> bool:
    return is_module(value) or (isinstance(value, Mapping) and _holds_arrays(value))


def _holds_arrays(value: object) -> bool:
    return any(is_array(leaf.value) for leaf in leaves(value))


def _is_training_state(key: str, value: object) -> bool:
    return bool(_TRAINING_STATE.search(key)) or getattr(value, "shape", None) == ()
