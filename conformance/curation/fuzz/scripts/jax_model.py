"""A model in JAX: a function of a tree of parameters, which have Flax's names and layout."""

from typing import Any

from conformance import spec
from conformance.curation.fuzz.scripts.jax_layers import LAYERS, ON_IMAGES
from conformance.curation.fuzz.scripts.outline import filled, forward_lines, model_arguments, returning
from conformance.curation.fuzz.scripts.request import Request
from conformance.curation.fuzz.scripts.text import block, call, mapping
from conformance.spec import PRECISIONS, Array, Arrays, Case, Shape

_TABLES = (spec.Embedding, spec.EmbeddingBags, spec.Positions)
_NORMS = (spec.BatchNorm, spec.LayerNorm, spec.RMSNorm, spec.GroupNorm)
_WEIGHTS: dict[type, str] = {
    **dict.fromkeys(_TABLES, "embedding"),
    **dict.fromkeys(_NORMS, "scale"),
    spec.Learned: "weight",
}
_BUFFERS = {
    "running_mean": "mean",
    "running_var": "var",
    "input_amax": "input_amax_history",
    "weight_amax": "kernel_amax_history",
    "gradient_amax": "output_grad_amax_history",
}


def keys(case: Case, name: str) -> tuple[str, str]:
    """Of a parameter or a buffer, in its tree."""
    module, _, role = name.rpartition(".")
    if role != "weight":
        return module, _BUFFERS.get(role, role)
    layer = next(x for x in spec.all_layers(case.model) if name in x.param_shapes())
    return module, _WEIGHTS.get(type(layer), "kernel")


def leaf(case: Case, tree: str, name: str) -> str:
    return tree + "".join(f'["{key}"]' for key in keys(case, name))


def to_flax(case: Case, name: str, x: Array) -> Array:
    """Kernels have their outputs last. Axes ahead of the parameter's own stay."""
    ndim = len(spec.param_shapes(case.model).get(name, ()))
    if ndim < 2 or x.ndim < ndim or keys(case, name)[1] in ("embedding", "weight"):
        return x
    if any(
        isinstance(each, spec.Experts) and name in each.param_shapes() for each in spec.all_layers(case.model)
    ):
        return x.swapaxes(-1, -2)
    first = x.ndim - ndim
    return x.transpose(*range(first), *range(first + 2, x.ndim), first + 1, first)


def nested(case: Case, sources: dict[str, str]) -> dict[str, dict[str, str]]:
    tree: dict[str, dict[str, str]] = {}
    for name, source in sources.items():
        module, role = keys(case, name)
        tree.setdefault(module, {})[role] = source
    return tree


def array(request: Request, name: str, x: Array) -> str:
    is_usual = x.dtype.name in ("float32", "int64", "bool")
    return call("jnp.array", request.numbers.source(name, x), *[f"jnp.{x.dtype.name}"] * (not is_usual))


def tree_of(request: Request, label: str, arrays: Arrays) -> dict[str, dict[str, str]]:
    case = request.case
    return nested(case, {k: array(request, f"{label}/{k}", to_flax(case, k, x)) for k, x in arrays.items()})


def statistics(request: Request) -> list[str]:
    """Flax counts no batches. An fp8 scale matters only while its history is all zeros."""
    tree = tree_of(request, "stats", {k: x for k, x in request.job.inputs.state.buffers.items() if x.ndim})
    for held in tree.values():
        scales = [role.replace("amax_history", "scale") for role in held if "amax" in role]
        held |= dict.fromkeys(scales, "jnp.ones(1, jnp.float32)")
    return [f"stats = {mapping(tree)}"] if tree else []


def carried(case: Case) -> list[str]:
    """What the forward pass gives besides its output."""
    is_balanced = any(getattr(x, "balance", 0) for x, _ in spec.calls(case.model, case.data.shape))
    return ["stats"] * bool(spec.buffer_shapes(case.model)) + ["penalty"] * is_balanced


def forward_arguments(request: Request) -> str:
    others = ["stats"] * ("stats" in carried(request.case))
    others += ["rng"] * ("dropout" in spec.features(request.case))
    return ", ".join(["params", model_arguments(request), *others])


def is_narrow(case: Case) -> bool:
    return PRECISIONS[case.precision].output.endswith("16")


def forward(request: Request) -> list[str]:
    case, shape = request.case, request.case.data.shape
    passed = ", ".join(["x", *carried(case)])

    def body(model: spec.Model, shape: Shape) -> list[str]:
        lines = forward_lines(model, shape, lambda part, shape: _expression(case, part, shape))
        return [*lines, f"return {passed}"] if carried(case) else returning(lines)

    lines = ["penalty = 0.0"] * ("penalty" in carried(case))
    if request.job.mode != "remat":
        return block(f"def forward({forward_arguments(request)})", lines + body(case.model, shape))
    for number, layer in enumerate(case.model, start=1):
        lines += ["@jax.checkpoint", *block(f"def layer{number}({passed})", body((layer,), shape)), ""]
        shape = layer.output_shape(shape)
    lines += [f"{passed} = layer{number + 1}({passed})" for number in range(len(case.model))]
    return block(f"def forward({forward_arguments(request)})", [*lines, f"return {passed}"])


def _expression(case: Case, part: Any, shape: Shape) -> str:
    source, dtype = filled(LAYERS, part, shape), f"jnp.{PRECISIONS[case.precision].output}"
    if type(part) in ON_IMAGES and len(shape) > 2:
        inner = (source if "$y" in source else f"$y = {source}").replace("$x", "$y")
        source = f"$y = jnp.moveaxis($x, 1, -1)\n{inner}\n$y = jnp.moveaxis($y, -1, 1)"
    if tied := getattr(part, "tied_to", None):
        is_kernel = keys(case, f"{tied}.weight")[1] == "kernel"
        source = source.replace("$tied", leaf(case, "params", f"{tied}.weight") + ".T" * (not is_kernel))
    places = {
        "$parts": f"(each.astype({dtype}) for each in ($x))" if is_narrow(case) else "$x",
        "$p": f'params["{getattr(part, "name", "")}"]',
        "$d": f", dtype={dtype}" * is_narrow(case),
        "$cast": f".astype({dtype})" * is_narrow(case),
    }
    for place, text in places.items():
        source = source.replace(place, text)
    return source
