"""Sorts what a training checkpoint holds by its structure."""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks.trees import array_leaves, children, is_module, is_stateful, require_within_limits
from conformance.tensors.arrays import is_array, is_instance
from conformance.tensors.formats.torch_tensors import NeedsGradient
from conformance.tensors.formats.unread import Parameter, name_of
from conformance.tensors.names import ABSOLUTE_PATH, dotted
from conformance.tensors.tensor import Shape
from conformance.weights.reading.logs import is_descriptive, is_measure

# Where the checkpoints of most tools keep the model. They name it, and decide nothing else.
MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "network")
# PyTorch's and MegEngine's optimizers, Optax's as dicts, schedulers, a scaler, NumPy's generators.
_STATE_FIELDS = (
    {"param_groups", "state"},
    {"count", "mu", "nu"},
    {"count", "v_row", "v_col"},
    {"mini_step", "gradient_step", "inner_opt_state"},
    {"last_epoch", "_last_lr"},
    {"last_epoch", "base_lrs"},
    {"scale", "growth_factor"},
    {"bit_generator", "state"},
)
# The states of PyTorch's generators on the CPU and on CUDA, and JAX's keys.
_RANDOM_STATES = {("uint8", (5056,)), ("uint8", (16,)), ("uint8", (816,)), ("uint32", (2,)), ("key<fry>", ())}

Kind = Literal[
    "module",  # or its state dict
    "weights",  # a parameter, or a tree of arrays
    "loose",  # arrays that nothing marks as weights
    "record",  # a counter, a log or a random state, if there is a model beside it
    "state",  # of an optimizer, a scheduler, a scaler or a generator
    "plain",  # holds no array
]


class CheckpointItem(NamedTuple):
    key: str
    value: Any
    kind: Kind


def items_of(tree: object) -> list[CheckpointItem]:
    """One for each key of a checkpoint, and of the checkpoints within it."""
    return _sorted("", tree, 0, count(1))


def is_parameter(name: str, value: Any) -> bool:
    if isinstance(value, NeedsGradient):  # a file does not tell a learned scalar from an undetached loss
        return bool(value.shape) or not (is_measure(name) or ABSOLUTE_PATH.search(name))
    if is_instance(value, "torch", "Tensor"):
        return frameworks.torch.modules.role_of(value) is not None
    return isinstance(value, Parameter)


def shapes_in(tree: object) -> dict[str, Shape]:
    """Of the arrays that could train."""
    arrays = (leaf for leaf in array_leaves(tree) if not leaf.transient)
    return {leaf.name: shape_of(leaf.value) for leaf in arrays if not _is_integer(leaf.value)}


def _sorted(key: str, node: Any, depth: int, visits: Iterator[int]) -> list[CheckpointItem]:
    require_within_limits(depth, next(visits))
    node = _named_tensors(node)
    if is_module(node) or _is_state_dict(node):
        return [CheckpointItem(key, node, "module")]
    if _is_training_state(node):
        return [CheckpointItem(key, node, "state")]
    if is_array(node):
        kind: Kind = "weights" if is_parameter(key, node) else "record" if is_record(node) else "loose"
        return [CheckpointItem(key, node, kind)]
    if not isinstance(node, Mapping | list | tuple):
        if is_stateful(node):
            return _sorted(key, node.state_dict(), depth + 1, visits)
        if not hasattr(node, "opt_state"):  # as Flax's TrainState has
            return [CheckpointItem(key, node, "weights" if any(array_leaves(node)) else "plain")]
    below = list(children(node) or ())
    is_train_state = {"params", "opt_state"} <= {child.name for child in below}  # even as plain dicts
    inner = []
    for child in below:
        if is_train_state and child.name == "opt_state":
            inner.append(CheckpointItem(dotted(key, child.name), child.value, "state"))
        else:
            inner += _sorted(dotted(key, child.name), child.value, depth + 1, visits)
    kinds = {item.kind for item in inner}
    if kinds - {"plain"} == {"state"}:
        return [CheckpointItem(key, node, "state")]
    if not depth or kinds & {"module", "state"}:
        return inner
    return [CheckpointItem(key, node, _kind_of_tree(node, inner))]


def _kind_of_tree(node: object, inner: list[CheckpointItem]) -> Kind:
    kinds = {item.kind for item in inner}
    if kinds <= {"plain"}:
        return "plain"
    if "weights" in kinds:
        return "weights"
    if kinds <= {"record", "plain"}:
        return "record"
    # Scalars are a log if they are in a list, or among strings.
    is_log = not isinstance(node, Mapping) or any(isinstance(item.value, str) for item in inner)
    return "record" if is_log and not any(shape_of(leaf.value) for leaf in array_leaves(node)) else "loose"


def _named_tensors(node: Any) -> Any:
    """`named_parameters()` and other runs of `(name, tensor)`, as a dict."""
    if isinstance(node, Iterator | ItemsView | ValuesView):
        node = list(node)
    if not (isinstance(node, list | tuple) and node and all(map(_is_named_tensor, node))):
        return node
    tensors = {}
    for name, tensor in node:
        if name in tensors:
            raise InputError(f"two tensors are named {name!r}")
        tensors[name] = tensor
    return _NamedTensors(tensors)


class _NamedTensors(dict[str, Any]):
    _metadata = ()  # the mark of a module's state dict


def _is_named_tensor(pair: object) -> bool:
    return (
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str) and is_array(pair[1])
    )


def _is_state_dict(node: object) -> bool:
    """As PyTorch marks it, or flat with dotted names."""
    if not isinstance(node, Mapping) or any(map(_is_training_state, node.values())):
        return False
    dotted_names = (name for name in node if isinstance(name, str) and "." in name)
    return "_metadata" in dir(node) or any(
        is_array(node[name])
        and shape_of(node[name])
        and not (is_descriptive(name) or ABSOLUTE_PATH.search(name))
        for name in dotted_names
    )


def _is_training_state(node: Any) -> bool:
    if isinstance(node, Mapping):
        is_from_nnx = len(node) == 2 and "step" in node and "opt_state" in node
        return is_from_nnx or any(all(field in node for field in fields) for fields in _STATE_FIELDS)
    if isinstance(node, list | tuple):
        is_twister = len(node) == 5 and isinstance(node[0], str) and node[0] == "MT19937"
        return is_twister or type(node).__module__.startswith("optax.")
    is_pickled = name_of(node).startswith("optax.")
    return is_pickled or hasattr(node, "param_groups") or is_instance(node, "flax.nnx", "Optimizer")


def is_record(array: Any) -> bool:
    """A counter, a random state, or one of NumPy's numbers."""
    is_counter = not shape_of(array) and _is_integer(array)
    return is_counter or isinstance(array, np.generic) or (_dtype(array), shape_of(array)) in _RANDOM_STATES


def _is_integer(array: object) -> bool:
    return _dtype(array).startswith(("int", "uint", "bool"))


def _dtype(array: object) -> str:
    return str(getattr(array, "dtype", "")).removeprefix("torch.")


def shape_of(array: object) -> Shape:
    return tuple(getattr(array, "shape", (1,)))
