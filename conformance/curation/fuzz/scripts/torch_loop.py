"""A whole script for PyTorch: building, the starting state, the steps and the tensor to check."""

import numpy as np

from conformance import spec
from conformance.curation.fuzz.scripts import outline
from conformance.curation.fuzz.scripts.outline import filled, when
from conformance.curation.fuzz.scripts.request import NoScript, Request
from conformance.curation.fuzz.scripts.text import block, call, mapping, page, unless
from conformance.curation.fuzz.scripts.torch_layers import HELPERS, LOSSES
from conformance.curation.fuzz.scripts.torch_model import Model, model_of, tensor
from conformance.curation.fuzz.scripts.torch_optimizers import (
    SCHEDULES,
    constructor,
    loading,
    optimizers,
    reading,
)
from conformance.spec import PRECISIONS, Array, Arrays

_IMPORTS = {
    "np": "import numpy as np",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
    "lr_scheduler": "from torch.optim import lr_scheduler",
    "swa_utils": "from torch.optim import swa_utils",
    "checkpoint": "from torch.utils.checkpoint import checkpoint",
}
_LAYOUTS = {
    "channels_last": """
def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
""",
    "transposed": """
def transposed(x):
    return x.mT.contiguous().mT if x.ndim > 1 else x
""",
    "strided": """
def strided(x):
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]
""",
}
_TF32 = "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {}"
_COMPILERS = {"aot_eager": '"aot_eager"', "compiled": None}
_MODES = {
    **dict.fromkeys(("eager", "remedied", "for_loop", "foreach", "fused", "checkpointed", *_COMPILERS), ""),
    "tf32": _TF32.format(True),
    "ieee": _TF32.format(False),
    "deterministic": "torch.use_deterministic_algorithms(True)  # needs CUBLAS_WORKSPACE_CONFIG=:4096:8",
}
_COUNTERS = {
    "loss_scale": "scaler.get_scale()",
    "growth_tracker": 'scaler.state_dict()["_growth_tracker"]',
    "ema_updates": "average.n_averaged.item()",
}


def write(request: Request) -> str:
    switches, model = _switches(request), model_of(request)
    parts, building = _built(request, model)
    definition = []
    if request.resumes_after:
        definition = block(f"def build({'lay_out' * _has_layouts(request)})", [*building, f"return {parts}"])
        building = [_rebuilt(request, parts, request.case.layout)]
    forward, each_pass = _forward(request, model)
    before = [f"{x}.zero_grad()" for x in optimizers(request.case) if len(request.batches) > 1]
    before += ["seen = []"] * (request.micro_batched and request.kind in ("loss", "output", "input_grad"))

    def given(name: str, x: Array, differentiable: bool) -> str:
        if request.case.layout == "channels-last" and name.endswith("input") and x.ndim == 4:
            return f"channels_last({tensor(request, name, x)})" + ".requires_grad_()" * differentiable
        return tensor(request, name, x, differentiable)

    after = _update(request, model) + _resume(request, parts)
    paragraphs = [
        model.definition,
        definition,
        forward,
        ['print("torch", torch.__version__)', *switches],
        building + _starting_state(request, model),
        *outline.loops(request, given, before, each_pass + _backward(request, model), after),
        outline.verdict(request, _got(request, model)),
    ]
    return page(_IMPORTS, HELPERS | _LAYOUTS, paragraphs)


def _switches(request: Request) -> list[str]:
    case, mode, features = request.case, request.job.mode, spec.features(request.case)
    if mode not in _MODES:
        raise NoScript(f"the mode {mode} has no script; those that have are {', '.join(_MODES)}")
    if mode == "compiled" and "dropout" in features:
        raise NoScript("Inductor draws dropout's masks in its own way, so the script's might be others")
    if request.device != "cpu" and (
        case.kernel.endswith("-attention") or ("dropout" in features and case.resume)
    ):
        raise NoScript("scripts neither choose an accelerator's attention kernel nor save its generator")
    needed = {
        _MODES[mode]: True,
        _TF32.format(True): "tf32" in (case.precision, mode),
        "torch.set_default_dtype(torch.float64)": mode == "remedied" and case.precision == "float64",
        "torch._dynamo.config.allow_rnn = True": mode in _COMPILERS
        and not {"lstm", "gru"}.isdisjoint(features),
    }
    return [line for line, is_needed in needed.items() if line and is_needed]


def _has_layouts(request: Request) -> bool:
    resume = request.case.resume if request.resumes_after else None
    return request.case.layout != "contiguous" or bool(resume and resume.layout != "contiguous")


def _lay_out(layout: str) -> str:
    return "torch.Tensor.contiguous" if layout == "contiguous" else layout.replace("-", "_")


def _rebuilt(request: Request, parts: str, layout: str) -> str:
    return f"{parts} = build({_lay_out(layout) * _has_layouts(request)})"


def _schedulers(request: Request) -> dict[str, str]:
    """The optimizer of each."""
    return {x.replace("optimizer", "scheduler"): x for x in optimizers(request.case) if request.case.schedule}


def _built(request: Request, model: Model) -> tuple[str, list[str]]:
    """The variables of all that has a state, and the lines that make them."""
    case, made = request.case, dict[str, str]()
    lines = [f"model = {model.constructor}"]
    frozen = (name for name in spec.param_shapes(case.model) if name not in case.trainable())
    lines += [f"{model.tensor(name)}.requires_grad_(False)" for name in frozen]
    if _has_layouts(request):
        lay_out = "lay_out" if request.resumes_after else _lay_out(case.layout)
        own = "p in model.parameters()"
        if not {"lstm", "gru"}.isdisjoint(spec.features(case)):
            own = 'p in (p for name, p in model.named_parameters() if "bias_hh" not in name)'
        lines += block(f"for {own}", [f"p.data = {lay_out}(p.data)"])
    if request.updates:
        made |= {name: constructor(request, model, groups) for name, groups in optimizers(case).items()}
        made |= {
            a: filled(SCHEDULES, case.schedule).replace("$x", b) for a, b in _schedulers(request).items()
        }
    if request.updates and case.ema:
        blend = f"swa_utils.get_ema_multi_avg_fn({case.ema.decay})"
        made["average"] = f"swa_utils.AveragedModel(model, multi_avg_fn={blend})"
    if request.differentiates and (s := case.scaler):
        made["scaler"] = call(
            "torch.amp.GradScaler", f'"{request.device.partition(":")[0]}"', init_scale=s.scale,
            growth_factor=unless(2, s.growth_factor), backoff_factor=unless(0.5, s.backoff_factor),
            growth_interval=unless(2000, s.growth_interval),
        )  # fmt: skip
    lines += [f"{name} = {source}" for name, source in made.items()]
    if request.updates and request.job.mode in _COMPILERS:
        backend = _COMPILERS[request.job.mode]
        lines += [
            f"{x}.step = {call('torch.compile', f'{x}.step', backend=backend)}" for x in optimizers(case)
        ]
    return ", ".join(["model", *made]), lines


def _starting_state(request: Request, model: Model) -> list[str]:
    case, state = request.case, request.job.inputs.state

    def loaded(module: str, arrays: Arrays, *, is_whole: bool) -> str:
        tensors = {model.paths[name]: tensor(request, f"{module}/{name}", x) for name, x in arrays.items()}
        return call(f"{module}.load_state_dict", mapping(tensors), strict=unless(True, is_whole))

    lines = [loaded("model", state.params | state.buffers, is_whole=model.is_regular)]
    if weights := getattr(case.loss, "class_weights", None):
        dtype = spec.numpy_dtype(PRECISIONS[case.precision].weights)
        lines += [f"class_weights = {tensor(request, 'class_weights', np.array(weights).astype(dtype))}"]
    if request.updates:
        for name, groups in optimizers(case).items():
            lines += loading(request, model, name, groups)
        if case.schedule and case.start.steps_done:
            steps = [f"{name}.step()" for name in _schedulers(request)]
            lines += block(f"for _ in range({case.start.steps_done})", steps)
        if case.ema:
            lines += [
                loaded("average.module", state.averages, is_whole=model.is_regular and not state.buffers)
            ]
            lines += [f"average.n_averaged.fill_({case.start.steps_done})"]
        if tracker := int(state.counters.get("growth_tracker", 0)):
            lines += [f'scaler.load_state_dict(scaler.state_dict() | {{"_growth_tracker": {tracker}}})']
    return lines + [f"torch.manual_seed({outline.dropout_seed(case)})"] * ("dropout" in spec.features(case))


def _forward(request: Request, model: Model) -> tuple[list[str], list[str]]:
    """A function, if the mode wraps one, and the lines that give `output` and `loss`."""
    case, mode = request.case, request.job.mode
    loss = filled(LOSSES, case.loss, spec.output_shape(case.model, case.data.shape))
    lines = [f"output = model({outline.model_arguments(request)})", f"loss = {loss}"]
    if case.precision.endswith("-autocast"):
        kind, dtype = request.device.partition(":")[0], PRECISIONS[case.precision].output
        lines = block(f'with torch.autocast("{kind}", torch.{dtype})', lines)
    for path in model.penalties:
        index, _, rest = path.partition(".")
        lines += [f"loss = loss + model{f'[{index}].{rest}' if index.isdigit() else f'.{path}'}"]
    if mode not in ("checkpointed", *_COMPILERS):
        return [], lines
    arguments = ", ".join(["model", *outline.variables(request)])
    function = block(f"def forward({arguments})", [*lines, "return output, loss"])
    if mode == "checkpointed":
        return function, [f"output, loss = checkpoint(forward, {arguments}, use_reentrant=False)"]
    decorator = call("@torch.compile", backend=_COMPILERS[mode], fullgraph=True)
    return [decorator, *function], [f"output, loss = forward({arguments})"]


def _gradient(request: Request, of: str, *, scaled: bool) -> str:
    return f"{of}.grad / scaler.get_scale()" if scaled and request.case.scaler else f"{of}.grad.clone()"


def _injected(request: Request, model: Model, *, late: bool) -> list[str]:
    lines = []
    for due, condition in outline.injections(request, late=late):
        first = ", ".join("0" * len(request.case.trainable()[due.param]))
        grad = f"{model.tensor(due.param)}.grad"
        if due.param in spec.sparse_params(request.case.model):
            added = [f"added = torch.zeros_like({grad}.to_dense())", f"added[{first}] = torch.{due.value}"]
            lines += when(condition, [*added, f"{grad} += added.to_sparse(1)"])
        else:
            lines += when(condition, [f"{grad}[{first}] += torch.{due.value}"])
    return lines


def _backward(request: Request, model: Model) -> list[str]:
    lines = ["loss = loss * share"] * request.micro_batched
    if request.differentiates:
        lines += ["scaler.scale(loss).backward()" if request.case.scaler else "loss.backward()"]
        lines += _injected(request, model, late=False)
    seen = {"loss": "loss.item()", "output": "output"}
    seen["input_grad"] = _gradient(request, outline.variable(request.owner), scaled=True)
    if request.micro_batched and request.kind in seen:
        return [*lines, f"seen.append({seen[request.kind]})"]
    return lines + [f"grad = {seen['input_grad']}"] * (request.kind == "input_grad")


def _update(request: Request, model: Model) -> list[str]:
    case, names = request.case, list(optimizers(request.case))

    def noted(kind: str, *, scaled: bool) -> list[str]:
        is_it = request.kind == kind
        return [f"grad = {_gradient(request, model.tensor(request.owner), scaled=scaled)}"] if is_it else []

    lines = noted("grad", scaled=True)
    if not request.updates:
        return lines
    late = _injected(request, model, late=True)
    # Where the gradients are not needed sooner, `step` unscales them: fused kernels do it themselves.
    sooner = "" if case.clip else " or ".join(x for _, x in outline.injections(request, late=True))
    unscales = bool(case.scaler and (case.clip or late))
    lines += when(sooner, [f"scaler.unscale_({name})" for name in names if unscales])
    checks = case.skip_nonfinite and not case.scaler
    if checks:
        lines += ["grads = [p.grad.to_dense() for p in model.parameters() if p.grad is not None]"]
        lines += ["finite = nn.utils.get_total_norm(grads).isfinite()"]
    lines += late
    if case.clip:
        kind = "norm" if isinstance(case.clip, spec.ClipNorm) else "value"
        params = model.parameters(list(case.trainable()))
        lines += [f"nn.utils.clip_grad_{kind}_({params}, {case.clip.limit})"]
    is_late = bool(request.batches and (due := request.batches[-1].injection) and due.after_unscaling)
    lines += noted("handed_grad", scaled=not (case.clip or is_late))
    following = [f"{name}.step()" for name in _schedulers(request)]
    following += ["average.update_parameters(model)"] * bool(case.ema)
    if case.scaler:
        lines += ["scale = scaler.get_scale()"] * bool(following)
        lines += [*(f"scaler.step({name})" for name in names), "scaler.update()"]
        return lines + when("scaler.get_scale() >= scale", following)
    closure = "lambda: loss.item()" * isinstance(case.optimizer, spec.LBFGS)
    return lines + when("finite" * checks, [f"{name}.step({closure})" for name in names] + following)


def _resume(request: Request, parts: str) -> list[str]:
    if not (request.resumes_after and request.case.resume):
        return []
    draws = "dropout" in spec.features(request.case)
    lines = [
        "file = io.BytesIO()",
        f"torch.save([part.state_dict() for part in ({parts})], file)",
        *["random_state = torch.get_rng_state()"] * draws,
        _rebuilt(request, parts, request.case.resume.layout),
        "file.seek(0)",
        *block(f"for part, saved in zip(({parts}), torch.load(file))", ["part.load_state_dict(saved)"]),
        *["torch.set_rng_state(random_state)"] * draws,
    ]
    return when(f"step == {request.resumes_after}" * (len(request.batches) > 1), lines)


def _got(request: Request, model: Model) -> str:
    name, several = request.owner, request.micro_batched
    match request.kind:
        case "":
            return ""
        case "loss":
            return "np.array(sum(seen))" if several else "np.array(loss.item())"
        case "counter":
            return f"np.array({_COUNTERS.get(name) or next(iter(_schedulers(request))) + '.last_epoch'})"
        case "output" | "input_grad" if several:
            source = "torch.cat(seen).detach()"
        case "output":
            source = "output.detach()"
        case "input_grad" | "grad" | "handed_grad":
            source = "grad"
        case "left_grad":
            source = f"{model.tensor(name)}.grad"
        case "param" | "buffer":
            source = f"{model.tensor(name)}.detach()"
        case "average":
            source = f"{model.tensor(name, 'average.module')}.detach()"
        case "slot":
            source = reading(request, model)
        case _:
            raise NoScript(f"a script cannot read a tensor of the kind {request.kind}")
    source += ".to_dense()" * (name in spec.sparse_params(request.case.model))
    return source + ".cpu()" * (request.device != "cpu") + ".double().numpy()"
