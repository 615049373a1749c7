"""A model in PyTorch: one module, a Sequential or a class, whichever is the least that will do."""

import re
from dataclasses import dataclass
from typing import Any

from conformance import spec
from conformance.curation.fuzz.scripts.outline import filled, forward_lines, model_arguments, returning
from conformance.curation.fuzz.scripts.request import Request
from conformance.curation.fuzz.scripts.text import block, call, identifier, listed
from conformance.curation.fuzz.scripts.torch_layers import CALLS, MODULES
from conformance.spec import PRECISIONS, Array, Shape

# What follows a module's path in that of its tensor, if not the spec's role
_RECURRENT = {"weight_ih": "weight_ih_l0", "weight_hh": "weight_hh_l0", "bias": "bias_ih_l0"}
_ROLES: dict[type, dict[str, str]] = {
    spec.LSTM: _RECURRENT,
    spec.GRU: _RECURRENT,
    spec.Learned: {"weight": ""},
    spec.Experts: {"gate_up.weight": "gate_up", "down.weight": "down"},
}


@dataclass(frozen=True)
class Model:
    definition: list[str]
    constructor: str
    paths: dict[str, str]  # the key in a state dict of each parameter and buffer
    is_regular: bool  # its state dict has the spec's tensors, each once
    order: list[str]  # the spec's names for `parameters()`, or none if they are in another order
    penalties: list[str]  # the attributes that add to the loss

    def tensor(self, name: str, root: str = "model") -> str:
        return re.sub(r"\.(\d+)(?=\.)", r"[\1]", f"{root}.{self.paths[name]}")

    def parameters(self, names: list[str]) -> str:
        return "model.parameters()" if names == self.order else listed(map(self.tensor, names))


def tensor(request: Request, name: str, x: Array, requires_grad: bool = False) -> str:
    return call(
        "torch.tensor",
        request.numbers.source(name, x),
        dtype=None if x.dtype.name in ("float32", "int64", "bool") else f"torch.{x.dtype.name}",
        device=None if request.device == "cpu" else f'"{request.device}"',
        requires_grad=requires_grad or None,
    )


def model_of(request: Request) -> Model:
    case = request.case
    called = list(spec.calls(case.model, case.data.shape))
    shapes = dict(reversed(called))
    parts: list[Any] = [p for x in spec.all_layers(case.model) for p in getattr(x, "tables", (x,))]
    modules = {x: filled(MODULES, x, shapes.get(x, ())) for x in parts if type(x) in MODULES}
    ties = [x for x in modules if isinstance(x, spec.Linear) and x.tied_to]
    recurrent = [x for x in modules if isinstance(x, spec.LSTM | spec.GRU)]
    is_chain = not ties and all(x in modules and _call(x, shape) == "$m($x)" for x, shape in called)
    definition = []
    if is_chain:
        names = {x: str(index) if len(called) > 1 else "" for index, x in enumerate(case.model)}
        chain = [modules[x] for x in case.model]
        constructor = call("nn.Sequential", *chain) if len(chain) > 1 else chain[0]
    else:
        names, constructor = _attributes(list(modules)), "Model()"
        built = [f"self.{names[x]} = {module}" for x, module in modules.items()]
        built += [f"nn.init.zeros_(self.{names[x]}.bias_hh_l0).requires_grad_(False)" for x in recurrent]
        built += [f"self.{names[x]}.weight = {_tied(x, names)}" for x in ties]
        lines = forward_lines(
            case.model,
            case.data.shape,
            lambda x, shape: _call(x, shape).replace("$m", f"self.{names.get(x)}"),
        )
        constructing = block("def __init__(self)", ["super().__init__()", *built])
        forward = block(f"def forward(self, {model_arguments(request)})", returning(lines))
        definition = block("class Model(nn.Module)", [*constructing, "", *forward])
    paths = {name: path for x in modules for name, path in _paths(x, names[x]).items()}
    balanced = (x for x, _ in called if isinstance(x, spec.Experts) and x.balance)
    penalties = [".".join(filter(None, (names[x], "penalty"))) for x in balanced]
    is_regular = not (ties or recurrent)
    # A module's own parameters come ahead of those of its children.
    is_ordered = is_regular and not any(isinstance(x, spec.Learned | spec.Experts) for x in modules)
    order = list(spec.param_shapes(case.model)) * is_ordered
    return Model(definition, constructor + _moved(request), paths, is_regular, order, penalties)


def _call(layer: Any, shape: Shape) -> str:
    return filled(CALLS, layer, shape) if type(layer) in CALLS else "$m($x)"


def _attributes(layers: list[Any]) -> dict[Any, str]:
    names = {x: identifier(x.name) for x in layers if hasattr(x, "name")}
    for index, layer in enumerate(layers):
        kind = type(layer).__name__.lower()
        names.setdefault(layer, f"{kind}_{index}" if kind in names.values() else kind)
    return names


def _paths(layer: Any, module: str) -> dict[str, str]:
    is_table = isinstance(layer, spec.Table)
    tensors = [f"{layer.name}.weight"] if is_table else layer.param_shapes() | layer.buffer_shapes()
    roles = {name: name.removeprefix(f"{layer.name}.") for name in tensors}
    renamed = _ROLES.get(type(layer), {})
    return {name: f"{module}.{renamed.get(role, role)}".strip(".") for name, role in roles.items()}


def _tied(layer: spec.Linear, names: dict[Any, str]) -> str:
    paths = {name: path for x, module in names.items() for name, path in _paths(x, module).items()}
    return f"self.{paths[f'{layer.tied_to}.weight']}"


def _moved(request: Request) -> str:
    dtype = PRECISIONS[request.case.precision].weights
    targets = [f'"{request.device}"'] * (request.device != "cpu") + [f"torch.{dtype}"] * (dtype != "float32")
    return call(".to", *targets) if targets else ""
