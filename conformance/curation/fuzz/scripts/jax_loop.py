"""A whole script for JAX: the functions of a step, the state that they thread, and the tensor to check."""

from functools import partial

from conformance import spec
from conformance.curation.fuzz.scripts import jax_layers, jax_model, jax_optimizers, outline
from conformance.curation.fuzz.scripts.jax_model import array, carried, leaf, to_flax, tree_of
from conformance.curation.fuzz.scripts.jax_optimizers import is_watched, passes
from conformance.curation.fuzz.scripts.outline import filled, when
from conformance.curation.fuzz.scripts.request import NoScript, Request
from conformance.curation.fuzz.scripts.text import block, call, listed, mapping, page, unless
from conformance.spec import Case, Injection

_IMPORTS = {
    "flax": "import flax",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "np": "import numpy as np",
    "optax": "import optax",
    "nn": "from flax import linen as nn",
    "DynamicScale": "from flax.training.dynamic_scale import DynamicScale",
    "Format": "from jax.experimental.layout import Format, Layout",
}
_LAYOUTS = {
    "channels_last": """
def channels_last(x):
    return jax.device_put(x, Format(Layout((3, 0, 1, 2)), x.sharding)) if x.ndim == 4 else x
""",
    "transposed": """
def transposed(x):
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return jax.device_put(x, Format(Layout(order), x.sharding)) if x.ndim > 1 else x
""",
}
_TF32 = 'jax.config.update("jax_default_matmul_precision", "tensorfloat32")'
_MODES = {
    "jit": "",
    "remat": "",
    "eager": 'jax.config.update("jax_disable_jit", True)',
    "tf32": _TF32,
    "ieee": _TF32.replace("tensorfloat32", "highest"),
    "deterministic": 'os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"',
}


def write(request: Request) -> str:
    switches, forward = _switches(request), jax_model.forward(request)
    functions, backward = _backward(request)
    update, updating = _update(request) if _updates(request) else ([], [])
    is_summed = passes(request.case) > 1 and request.kind in ("loss", "output", "input_grad")
    before = ["seen = []"] * is_summed
    if "dropout" in spec.features(request.case):
        count = max(len(request.case.data.micro_batches), 1)
        before += [f"key, {'*rngs' if request.micro_batched else 'rng'} = jax.random.split(key, {1 + count})"]
    each_pass = backward + [f"seen.append({_of_a_pass(request)})"] * is_summed + updating
    if _is_joint(request):
        before, each_pass = before + each_pass, []
    paragraphs = [
        forward,
        *functions,
        *update,
        switches,
        _starting_state(request),
        *outline.loops(
            request, lambda name, x, _: array(request, name, x), before, each_pass, _resume(request)
        ),
        outline.verdict(
            request, f"np.asarray({_got(request)}, np.float64)", partial(to_flax, request.case, request.owner)
        ),
    ]
    return page(_IMPORTS, jax_layers.HELPERS | jax_optimizers.HELPERS | _LAYOUTS, paragraphs)


def _switches(request: Request) -> list[str]:
    case, mode, (platform, _, index) = request.case, request.job.mode, request.device.partition(":")
    if mode not in _MODES:
        raise NoScript(f"the mode {mode} has no script; those that have are {', '.join(_MODES)}")
    if "strided" in (case.layout, case.resume and case.resume.layout):
        raise NoScript("a JAX array is never a strided view")
    if platform == "cuda" and case.kernel == "cudnn-attention":
        raise NoScript("scripts do not choose an accelerator's attention kernel")
    needed = {
        _MODES[mode]: True,
        _TF32: "tf32" in (case.precision, mode),
        'jax.config.update("jax_enable_x64", True)': case.precision == "float64",
        f'jax.config.update("jax_platforms", "{platform}")': True,
        f'jax.config.update("jax_default_device", jax.devices()[{index}])': bool(index),
        'print("jax", jax.__version__, "flax", flax.__version__, "optax", optax.__version__)': True,
    }
    return [line for line, is_needed in needed.items() if line and is_needed]


def _updates(request: Request) -> bool:
    return request.updates or is_watched(request)


def _is_joint(request: Request) -> bool:
    """Whether several micro-batches go into one backward pass."""
    return request.micro_batched and bool(request.case.scaler)


def _jitted(request: Request, head: str, body: list[str]) -> list[str]:
    return ["@jax.jit"] * (request.job.mode != "eager") + block(f"def {head}", body)


def _laid_out(layout: str) -> list[str]:
    return [f"params = jax.tree.map({layout.replace('-', '_')}, params)"] * (layout != "contiguous")


def _starting_state(request: Request) -> list[str]:
    case, state = request.case, request.job.inputs.state
    lines = [f"params = {mapping(tree_of(request, 'params', state.params))}", *jax_model.statistics(request)]
    if _updates(request):
        lines += jax_optimizers.transformation(request, spoils=any(outline.injections(request, late=True)))
        lines += ["opt_state = tx.init(params)", *jax_optimizers.loading(request)]
        if case.ema:
            lines += [f"average = {mapping(tree_of(request, 'average', state.averages))}"]
    if s := case.scaler:
        scaler = call(
            "DynamicScale", growth_factor=unless(2, s.growth_factor),
            backoff_factor=unless(0.5, s.backoff_factor), growth_interval=unless(2000, s.growth_interval),
            fin_steps=f"jnp.int32({int(state.counters['growth_tracker'])})",
            scale=f"jnp.array({state.counters['loss_scale']}, float)",
        )  # fmt: skip
        lines += [f"scaler = {scaler}"]
    if "dropout" in spec.features(case):
        lines += [f"key = jax.random.PRNGKey({outline.dropout_seed(case)})"]
    return lines + _laid_out(case.layout)


def _first(case: Case, due: Injection) -> str:
    return f"[{', '.join('0' * len(case.trainable()[due.param]))}]"


def _spikes(injections: list[tuple[Injection, str]]) -> str:
    """What each injection adds in this pass."""
    return listed(f"np.{due.value}" + f" if {test} else 0.0" * bool(test) for due, test in injections)


def _added(case: Case, due: Injection, addend: str) -> str:
    grad = leaf(case, "grads", due.param)
    return f"{grad} = {grad}.at{_first(case, due)}.add({addend})"


def _loss_function(request: Request, arguments: list[str], extras: str) -> list[str]:
    case = request.case
    loss = filled(jax_layers.LOSSES, case.loss, spec.output_shape(case.model, case.data.shape))
    lines = [
        f"{', '.join(['output', *carried(case)])} = forward({jax_model.forward_arguments(request)})",
        *loss.replace("$x", "output" + ".astype(float)" * jax_model.is_narrow(case)).splitlines(),
        *["loss += penalty"] * ("penalty" in carried(case)),
        f"return loss * share, {extras}",
    ]
    return block(f"def loss_fn({', '.join(arguments)})", lines)


def _backward(request: Request) -> tuple[list[list[str]], list[str]]:
    """The functions, and the lines that call them."""
    case, has_stats = request.case, "stats" in carried(request.case)
    # Even a share of 1 is an argument, as in the adapter. Without it XLA folds constants in another way.
    per_pass = [*outline.variables(request), "share"]
    per_pass += ["rng"] * ("dropout" in spec.features(case))
    arguments = ["params", *per_pass, *["stats"] * has_stats]
    extras = "(output, stats)" if has_stats else "output"
    functions, lines = [_loss_function(request, arguments, extras)], []
    histories = [x.name for x in dict.fromkeys(spec.all_layers(case.model)) if isinstance(x, spec.Fp8Linear)]
    inputs = map(outline.variable, request.job.inputs.batches[0].micro_batches[0].differentiable())
    varied = ["params", *inputs, *["stats"] * bool(histories)]
    positions = tuple(map(arguments.index, varied))
    grads = f"({', '.join(['grads', *(f'{name}_grad' for name in varied[1:])])})" if varied[1:] else "grads"
    early = list(outline.injections(request, late=False, by_pass=not case.scaler))
    spiked = early if case.scaler else []
    name, result = "loss_fn", f"(loss, {extras})"
    if _is_joint(request) or spiked:
        functions += [_total_loss(request, arguments, per_pass, extras, [due for due, _ in spiked])]
        name, result = "total_loss", f"(_, (loss, {extras}))"
    given = (
        {"share": f"share * {passes(case)}", "rng": "rngs[index]"} if passes(case) > 1 else {"share": "1.0"}
    )
    if _is_joint(request):
        given, lines = (
            {"rng": "rngs"},
            [f"{', '.join(outline.variables(request))}, share = zip(*micro_batches)"],
        )
    values = [given.get(each, each) for each in arguments] + [_spikes(spiked)] * bool(spiked)
    differentiated = f"value_and_grad({name}, {positions if varied[1:] else 0}, has_aux=True)(*arguments)"
    if case.scaler:
        functions += [_jitted(request, "backward(scaler, *arguments)", [f"return scaler.{differentiated}"])]
        lines += [f"scaler, finite, {result}, {grads} = {call('backward', 'scaler', *values)}"]
    else:
        functions += [_jitted(request, "backward(*arguments)", [f"return jax.{differentiated}"])]
        lines += [f"{result}, {grads} = {call('backward', *values)}"]
        lines += [line for due, test in early for line in when(test, [_added(case, due, f"np.{due.value}")])]
    return functions, lines + [f'stats["{name}"] = stats_grad["{name}"]' for name in histories]


def _total_loss(
    request: Request, arguments: list[str], per_pass: list[str], extras: str, spiked: list[Injection]
) -> list[str]:
    """All that DynamicScale has to see in one pass."""
    case, others = request.case, arguments[1 + len(per_pass) :]
    lines = [f"loss, {extras} = {call('loss_fn', *arguments)}"]
    if _is_joint(request):
        body = [f"part, {extras} = {call('loss_fn', 'params', '*each', *others)}"]
        body += ["loss, outputs = loss + part, [*outputs, output]"]
        lines = ["loss, outputs = 0.0, []", *block(f"for each in {call('zip', *per_pass)}", body)]
        lines += ["output = jnp.concatenate(outputs)"]
    terms = [
        f"spikes[{index}] * {leaf(case, 'params', due.param)}{_first(case, due)}.astype(float)"
        for index, due in enumerate(spiked)
    ]
    lines += ["# A spike goes into the gradient of one weight."] * bool(spiked)
    lines += [f"return {' + '.join(['loss', *terms])}, (loss, {extras})"]
    return block(call("def total_loss", *arguments, *["spikes"] * bool(spiked)), lines)


def _update(request: Request) -> tuple[list[list[str]], list[str]]:
    """The functions, and the lines that call them."""
    case, functions = request.case, []
    arguments = ["params", "opt_state", "grads", *["finite"] * bool(case.scaler)]
    late = list(outline.injections(request, late=True))
    if passes(case) > 1:
        late = [(due, " and ".join(filter(None, (x, f"index == {passes(case) - 1}")))) for due, x in late]
    if late:
        adding = [_added(case, due, f"spikes[{index}]") for index, (due, _) in enumerate(late)]
        body = ["grads = jax.tree.map(jnp.asarray, grads)", *adding, "return grads, state"]
        functions += [block("def spoil(grads, state, params, *, spikes)", body)]
    step = call("tx.update", "grads, opt_state, params", spikes="spikes" if late else None)
    new = "optax.apply_updates(params, updates), new_state"
    body = [f"updates, new_state = {step}"]
    if case.scaler:
        body += [f"new = {new}", "new = jax.tree.map(partial(jnp.where, finite), new, (params, opt_state))"]
        new = "*new" if is_watched(request) else "new"
    body += [f"return {new}" + ', optax.tree.get(new_state, "measurement")["grads"]' * is_watched(request)]
    functions += [_jitted(request, call("update", *arguments, *["spikes"] * bool(late)), body)]
    updated = call("update", *arguments, *[_spikes(late)] * bool(late))
    lines = [f"params, opt_state{', watched' * is_watched(request)} = {updated}"]
    if case.ema:
        blend = f"return optax.incremental_update(params, average, 1 - {case.ema.decay})"
        functions += [_jitted(request, "averaged(params, average)", [blend])]
        signs = ["finite"] * bool(case.scaler) + [f"index == {passes(case) - 1}"] * (passes(case) > 1)
        signs += ['optax.tree.get(opt_state, "last_finite")'] * case.skip_nonfinite
        lines += when(" and ".join(signs), ["average = averaged(params, average)"])
    if len(request.batches) * passes(case) == 1:
        return functions, lines
    if case.resume and request.resumes_after and case.resume.layout != case.layout:
        lines += when(f"step <= {request.resumes_after}", _laid_out(case.layout))
        return functions, lines + when(f"step > {request.resumes_after}", _laid_out(case.resume.layout))
    return functions, lines + _laid_out(case.layout)


def _resume(request: Request) -> list[str]:
    case = request.case
    if not (request.resumes_after and case.resume):
        return []
    held = {"stats": "stats" in carried(case), "scaler": case.scaler, "average": case.ema}
    parts = ", ".join(["params", "opt_state", *(name for name, is_held in held.items() if is_held)])
    lines = [
        f"saved = flax.serialization.to_bytes(({parts}))",
        f"{parts} = jax.device_put(flax.serialization.from_bytes(({parts}), saved))",
        *_laid_out(case.resume.layout),
    ]
    return when(f"step == {request.resumes_after}" * (len(request.batches) > 1), lines)


def _of_a_pass(request: Request) -> str:
    return f"{outline.variable(request.owner)}_grad" if request.kind == "input_grad" else request.kind


def _got(request: Request) -> str:
    case, name, count = request.case, request.owner, passes(request.case)
    trees = {"param": "params", "buffer": "stats", "average": "average", "grad": "grads"}
    counters = {
        "loss_scale": "scaler.scale",
        "growth_tracker": "scaler.fin_steps",
        "schedule_step": jax_optimizers.count_of('== "ScaleByScheduleState"'),
    }
    match request.kind:
        case "":
            return ""
        case "loss" | "output" | "input_grad" if count > 1:
            joined = (
                "sum(map(float, seen))" if request.kind == "loss" else "np.concatenate(seen).astype(float)"
            )
            return joined + f" / {count}" * (request.kind != "output")
        case "input_grad" if _is_joint(request):
            return f"np.concatenate({_of_a_pass(request)})"
        case "loss" | "output" | "input_grad":
            return _of_a_pass(request)
        case "slot":
            return jax_optimizers.reading(request)
        case "counter" if name in counters:
            return counters[name]
        case _ if is_watched(request):
            return leaf(case, "watched", name)
        case kind if kind in trees and not name.endswith(".num_batches_tracked"):
            return leaf(case, trees[kind], name)
    raise NoScript(f"Flax and Optax keep no {request.kind} {name}")
