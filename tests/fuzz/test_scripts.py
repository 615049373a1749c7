"""A script has to end as the judge does on the adapter's own run."""

import ast
import importlib
import re
import sys
import warnings
from dataclasses import replace

import ml_dtypes
import msgspec
import numpy as np
import pytest

from conformance import spec
from conformance.adapter import Unsupported
from conformance.cases import catalogue, is_small
from conformance.curation.fuzz.scripts import NoScript, Wrong, script
from conformance.curation.fuzz.scripts.numbers import Numbers
from conformance.curation.fuzz.scripts.text import page
from conformance.judge.elements import ByElement
from conformance.oracle.expect.record import expect
from conformance.results.finding import LIMIT
from conformance.runner.workers.execute import Job, execute
from conformance.spec.inputs import generate

SMALL = [name for name, case in catalogue().items() if is_small(case)]
DEFAULT_MODE = {"torch": "eager", "jax": "jit"}
FRAMEWORKS = {"torch": {"torch"}, "jax": {"jax", "flax", "optax"}}
TINY = spec.Case(
    name="tiny",
    model=(spec.Linear("fc", 2, 2),),
    data=spec.Data((2, 2)),
    loss=spec.MSE(),
    optimizer=spec.SGD(lr=0.1),
    steps=1,
)


def tiny(**changes):
    return msgspec.structs.replace(TINY, **changes)


def judged(backend, case, mode):
    """The job, and the judge's view of each tensor of the adapter's run."""
    pytest.importorskip(backend)
    adapter = importlib.import_module(f"conformance.adapters.{backend}").ADAPTER
    job = Job(case, generate(case), mode)
    expectations, _ = expect(case, job.inputs, execute(adapter, job, "cpu"))
    return job, [ByElement(*each) for each in expectations if ", " not in each.at.tensor]  # not masks' counts


def wrong_of(seen):
    return Wrong(seen.at.step, seen.at.tensor, seen.expected, LIMIT * seen.scale, seen.at.stage)


def status(files, folder):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    if b"torch.compile" in files["script.py"]:
        sys.modules["torch"].compiler.reset()  # or earlier scripts use up the limit on recompiling
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            exec(compile(files["script.py"], "script.py", "exec"), {"__file__": str(folder / "script.py")})
        except SystemExit as ending:
            return ending.code
    return None


def one_of_each_kind(tensors, turn=0):
    """From the last step that has the kind."""
    kinds = {}
    for seen in tensors:
        kinds.setdefault(seen.at.tensor.partition("/")[0], []).append(seen)
    latest = ([x for x in some if x.at.step == some[-1].at.step] for some in kinds.values())
    return [some[turn % len(some)] for some in latest]


def check(backend, job, tensors, folder):
    for seen in tensors:
        files = script(backend, job, wrong_of(seen))
        assert status(files, folder) == (0 if seen.ok else 1), seen.at


def sweep(backend, case, mode, folder, most=None):
    try:
        job, tensors = judged(backend, case, mode)
        script(backend, job, None)
    except (Unsupported, NoScript) as refusal:
        pytest.skip(str(refusal))
    # Optax keeps no such count.
    tensors = [x for x in tensors if (backend, x.at.tensor) != ("jax", "counter/ema_updates")]
    right, turn = [x for x in tensors if x.ok and x.observed is not None], len(case.name)
    chosen = one_of_each_kind(right, turn)[::-1]
    chosen += one_of_each_kind([seen for seen in right if seen.at.step == 1], turn + 1)
    if most:
        chosen = [
            next(x for x in chosen if x.at.tensor.startswith("param")),
            *(chosen * 9)[turn::5][: most - 1],
        ]
    check(backend, job, chosen, folder)


@pytest.fixture(autouse=True)
def switches_as_found():
    """A script sets them for its whole process."""
    yield
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_disable_jit", False)
        jax.config.update("jax_enable_x64", False)
    if torch := sys.modules.get("torch"):
        torch.set_default_dtype(torch.float32)


LOOP = tiny(
    model=(spec.Linear("fc", 2, 2), spec.Residual((spec.Tanh(),))),
    data=spec.Data((2, 2), micro_batches=(1, 1)),
    optimizer=spec.Adam(lr=0.1),
    schedule=spec.Cosine(8),
    scaler=spec.LossScaler(),
    ema=spec.EMA(0.9),
    injections=(spec.Injection(1, "fc.bias"),),
    resume=spec.Resume(2, "transposed"),
    steps=3,
)
QUICK = [
    ("torch", TINY, "param/fc.weight"),
    ("torch", LOOP, "slot/fc.weight/exp_avg"),
    ("torch", catalogue()["dropout/micro-batches"], "output"),
    ("torch", catalogue()["model/convnet"], "input_grad/input"),
    ("jax", TINY, "param/fc.weight"),
    ("jax", LOOP, "slot/fc.weight/exp_avg"),
]


@pytest.mark.parametrize(("backend", "case", "tensor"), QUICK, ids=lambda x: getattr(x, "name", x))
def test_a_script_passes_until_one_expected_element_moves(backend, case, tensor, tmp_path, capsys):
    job, tensors = judged(backend, case, DEFAULT_MODE[backend])
    wrong = wrong_of([seen for seen in tensors if seen.at.tensor == tensor][-1])
    files = script(backend, job, wrong)
    assert status(files, tmp_path) == 0
    assert re.search(rf"^{backend} \d.*\n(.*\n)?got .*\nexpected ", capsys.readouterr().out)

    moved = wrong.expected.copy()
    moved.flat[1] += 3 * np.broadcast_to(wrong.allowed, moved.shape).flat[1] + 1e-30
    assert status(script(backend, job, replace(wrong, expected=moved)), tmp_path) == 1

    imports = [
        x for x in ast.walk(ast.parse(files["script.py"])) if isinstance(x, ast.Import | ast.ImportFrom)
    ]
    roots = {(getattr(x, "module", None) or x.names[0].name).partition(".")[0] for x in imports}
    assert roots - sys.stdlib_module_names == {"numpy", *FRAMEWORKS[backend]}
    assert ("inputs.npz" in files) == (case.name != "tiny")


@pytest.mark.parametrize(
    ("name", "mode", "tensor"),
    [
        ("bf16-weights/sgd", "fused", "param/"),
        ("sgd/nesterov", "foreach", "left_grad/"),
        ("batchnorm/rows", "checkpointed", "buffer/"),
        ("resume/into-channels-last-adam", "fused", "param/"),
        ("scaler/sgd/momentum-fresh", "fused", "slot/"),
    ],
)
def test_a_script_shows_a_declared_bug_only_in_its_mode(name, mode, tensor, tmp_path, torch):
    # New memory may hold zeros, which would hide the last of these bugs. With this switch it holds NaN.
    torch.use_deterministic_algorithms(True)
    try:
        job, tensors = judged("torch", catalogue()[name], mode)
        first = next((x for x in tensors if x.at.tensor.startswith(tensor) and not x.ok), None)
        if first is None:
            pytest.skip(f"torch {torch.__version__} does not have this bug")
        assert status(script("torch", job, wrong_of(first)), tmp_path) == 1
        assert status(script("torch", replace(job, mode="for_loop"), wrong_of(first)), tmp_path) == 0
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_state_is_checked_as_it_was_set_and_as_it_was_restored(tmp_path):
    job, tensors = judged("torch", LOOP, "eager")
    chosen = [x for x in tensors if (x.at.stage, x.at.tensor) == ("setup", "param/fc.weight")]
    assert [seen.at.step for seen in chosen] == [0, 3]
    check("torch", job, chosen, tmp_path)


def test_with_no_wrong_tensor_a_script_runs_all_steps(tmp_path, torch, monkeypatch):
    steps = []
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: steps.append(self))
    case = tiny(steps=4)
    assert status(script("torch", Job(case, generate(case), "eager"), None), tmp_path) is None
    assert len(steps) == 4


@pytest.mark.parametrize(
    ("backend", "case", "mode", "reason"),
    [
        ("keras", TINY, "eager", "none for keras"),
        ("torch", TINY, "ddp", "mode ddp"),
        ("jax", TINY, "fsdp", "mode fsdp"),
        ("torch", tiny(optimizer=spec.Lion(lr=0.1)), "eager", "no Lion"),
        ("torch", catalogue()["dropout/mlp"], "compiled", "masks"),
        ("jax", tiny(layout="strided"), "jit", "strided"),
    ],
)
def test_what_has_no_script_says_why(backend, case, mode, reason):
    with pytest.raises(NoScript, match=reason):
        script(backend, Job(case, generate(case), mode), None)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_literals_give_the_very_bits_in_the_fewest_digits(dtype):
    drawn = np.random.default_rng(0).normal(size=200) * np.logspace(-9, 3, 200)
    x = np.array([*drawn, -0.0, np.inf]).astype(dtype)
    source = Numbers(in_file=False).source("x", x)
    assert np.array(eval(source, {"np": np})).astype(dtype).tobytes() == x.tobytes()
    assert Numbers(in_file=False).source("x", np.array([0.1, 3]).astype(dtype)) == "[0.1, 3.0]"


def test_breaking_a_long_line_does_not_change_its_meaning():
    word = "a" * 45
    lines = [
        f"f({word} for {word}, b in g({word}, {word}))",
        f'f(lambda a, b: {word}, "one, (two", ({word},), ({word} + {word} + {word}))',
        f"f([{', '.join(['-1e-05'] * 40)}])",
    ]
    text = page({}, {}, [lines])
    assert max(map(len, text.splitlines())) < max(map(len, lines))
    assert ast.dump(ast.parse(text)) == ast.dump(ast.parse("\n".join(lines)))


@pytest.mark.full
@pytest.mark.parametrize("name", SMALL)
def test_every_small_case_in_torch(name, tmp_path):
    sweep("torch", catalogue()[name], "eager", tmp_path)


def covering(names):
    """A few cases that between them have every feature that any has."""
    features = {name: set(spec.features(catalogue()[name])) for name in names}
    chosen, left = [], set().union(*features.values())
    while left:
        chosen.append(max(names, key=lambda name: len(features[name] & left)))
        left -= features[chosen[-1]]
    return sorted(chosen, key=names.index)


@pytest.mark.full
@pytest.mark.parametrize("name", covering(SMALL))
def test_every_feature_in_jax(name, tmp_path):
    sweep("jax", catalogue()[name], "jit", tmp_path, most=3)


OTHER_MODES = [
    *(("torch", mode) for mode in ("remedied", "for_loop", "foreach", "fused", "checkpointed", "aot_eager")),
    *(("jax", mode) for mode in ("eager", "remat")),
]


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["scaler/adam/clipped", "batchnorm/rows", "dropout/resumed", "recurrent/gru"]
)
@pytest.mark.parametrize(("backend", "mode"), OTHER_MODES)
def test_the_other_modes(backend, mode, name, tmp_path):
    sweep(backend, catalogue()[name], mode, tmp_path, most=2)


@pytest.mark.full
def test_a_script_shows_a_bug_of_inductor(tmp_path):
    pool = spec.AvgPool((2,), 2, ceil_mode=True)
    job, tensors = judged(
        "torch", tiny(model=(spec.Linear("fc", 3, 3), pool), data=spec.Data((2, 1, 3))), "compiled"
    )
    check("torch", job, [x for x in tensors if x.at.tensor in ("grad/fc.weight", "output")], tmp_path)
