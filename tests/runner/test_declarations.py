"""Conventions and known bugs excuse what they name, and nothing else."""

import numpy as np
import pytest
from harness import conformance, correct_run, with_step
from manual import blocks

from conformance.errors import InputError
from conformance.faults import FAULTS
from conformance.faults.fault import planted
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.step import first_step
from conformance.oracle.step import simulate
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import Crash

pytestmark = pytest.mark.slow

CONVENTION = '[[convention]]\nfault = "rmsprop-eps-inside-root"\nsummary = "no switch"\n'
NAMED = '[[bug]]\nname = "stuck"\nsummary = "statistics stay"\n'
BUG = NAMED + 'tensors = ["buffer/bn.*"]\nsymptom = "unchanged"\n'


@pytest.fixture
def verdict(tmp_path):
    def judged(declarations, name, *faults, change=lambda record: record):
        (path := tmp_path / "known bugs.toml").write_text(declarations, "utf-8")
        case, inputs, _ = correct_run(name)
        with planted([FAULTS[fault] for fault in faults], case) as faulty:
            record = change(simulate(faulty, inputs, Arithmetic(dtype="float32")))
        return Engine("numpy", known_bugs=path).verdict(
            Job(case, inputs, "eager"), record, first_step(case, inputs)
        )

    return judged


def test_a_convention_holds_and_lists_what_the_reference_leaves_out(verdict):
    result = verdict(CONVENTION, "rmsprop/eps", "rmsprop-eps-inside-root")
    assert result.status == "convention"
    assert result.conventions[0].startswith("rmsprop-eps-inside-root")
    assert result.left_out == ("param/fc1.bias", "param/fc1.weight", "param/fc2.bias", "param/fc2.weight")
    assert result.stages["reference"].tensor == "loss"


def test_a_run_under_a_convention_is_still_judged_in_full(verdict):
    result = verdict(CONVENTION, "rmsprop/eps", "rmsprop-eps-inside-root", "step-applied-twice")
    assert (result.status, result.stage) == ("fail", "update")
    assert [cause.split(":")[0] for cause in result.diagnosis] == ["step-applied-twice"]


def test_a_convention_that_does_not_touch_the_case_is_a_plain_pass(verdict):
    assert verdict(CONVENTION, "adamw/mlp").status == "pass"


def test_a_convention_that_no_longer_holds_is_stale(verdict):
    result = verdict(CONVENTION, "rmsprop/eps")
    assert (result.status, result.stale) == ("pass", ("convention rmsprop-eps-inside-root",))


def test_a_known_bug_excuses_its_tensors(verdict):
    result = verdict(BUG, "model/convnet", "running-statistics-stuck")
    assert (result.status, result.stage, result.known_bugs) == (
        "known",
        "buffers",
        ("stuck: statistics stay",),
    )


def test_a_known_bug_excuses_no_other_tensor(verdict):
    result = verdict(BUG, "model/convnet", "running-statistics-stuck", "no-bias-correction")
    assert (result.status, result.stage) == ("fail", "update")
    assert result.diagnosis[0].startswith("no-bias-correction")


@pytest.mark.parametrize(
    ("dtype", "gain", "status"), [("float32", 1, "known"), ("float32", 2, "fail"), ("float64", 1, "fail")]
)
def test_an_uncast_output_is_excused_its_dtype_alone(verdict, dtype, gain, status):
    def widened(record):
        return with_step(record, 1, result={"output": gain * record[0].steps[0].result.output.astype(dtype)})

    declarations = NAMED + 'tensors = ["output"]\nsymptom = "uncast"'
    assert verdict(declarations, "bf16-autocast/mlp", change=widened).status == status


@pytest.mark.parametrize(
    ("first", "gain", "earlier_gain", "status"),
    [(np.inf, 1, 1, "known"), (np.inf, 2, 1, "fail"), (9.0, 1, 1, "fail"), (np.inf, 1, 2, "fail")],
)
def test_an_overflow_excuses_only_what_is_not_finite_and_what_follows(
    verdict, first, gain, earlier_gain, status
):
    def overflowed(record):
        earlier, output = (step.result.output for step in record[0].steps[:2])
        output = gain * output
        output.flat[0] = first
        record = with_step(record, 1, result={"output": earlier_gain * earlier})
        return with_step(record, 2, result={"output": output, "loss": np.nan})

    declarations = NAMED + 'tensors = ["output"]\nsymptom = "overflow"\nwhen = ["sgd.momentum"]'
    assert verdict(declarations, "sgd/momentum", change=overflowed).status == status


@pytest.mark.parametrize(
    ("loss", "status"), [("inf", "known"), ("-inf", "fail"), ("nan", "fail"), ("1e9", "fail")]
)
def test_an_infinite_loss_is_excused_only_with_the_right_sign(verdict, loss, status):
    def overflowed(record):
        return with_step(record, 1, result={"loss": float(loss)})

    declarations = NAMED + 'tensors = ["loss"]\nsymptom = "infinite"'
    assert verdict(declarations, "sgd/mlp", change=overflowed).status == status


@pytest.mark.parametrize(("spoils", "status"), [("true", "known"), ("false", "fail")])
def test_later_steps_are_excused_only_on_request(verdict, spoils, status):
    def wrong_later(record):
        return with_step(record, 2, result={"loss": 0.0})

    declarations = f'{BUG.replace("unchanged", "garbage")}when = ["batchnorm"]\nspoils_later_steps = {spoils}'
    assert (
        verdict(declarations, "model/convnet", "running-statistics-stuck", change=wrong_later).status
        == status
    )


@pytest.mark.parametrize(
    ("extra", "stale"),
    [
        ("", ("bug stuck",)),
        ("intermittent = true", ()),
        (f'seen.numpy = ["{np.__version__}"]', ("bug stuck",)),
        ('seen.numpy = ["0.1"]', ()),
    ],
)
def test_a_known_bug_that_does_not_show_is_stale(verdict, extra, stale):
    result = verdict(BUG + extra, "model/convnet")
    assert (result.status, result.stale) == ("pass", stale)


@pytest.mark.parametrize(
    ("scope", "status"),
    [
        ('versions = "numpy>=1"', "known"),
        ('versions = "numpy<1"', "fail"),
        ('versions = "jaxlib>=0"', "fail"),
        ('seen.numpy = ["0.1"]', "known"),
        ('fixed.numpy = "99.0"', "known"),
        ('fixed.numpy = "1.0"', "fail"),
        ('backend = "torch"', "fail"),
        ('backend = "installed-elsewhere"', "fail"),
        ('modes = ["fused"]', "fail"),
        ('devices = ["cuda"]', "fail"),
        ('cases = ["model/*"]', "known"),
        ('when = ["batchnorm", "lstm|adamw", "!sgd"]', "known"),
        ('when = ["batchnorm.frozen"]', "fail"),
    ],
)
def test_a_declaration_keeps_to_its_scope(verdict, scope, status):
    assert verdict(BUG + scope, "model/convnet", "running-statistics-stuck").status == status


@pytest.mark.parametrize(
    ("message", "status"), [("TypeError: no lr", "known"), ("ValueError: no lr", "error")]
)
def test_a_known_error_has_to_match_its_pattern(verdict, message, status):
    declarations = '[[bug]]\nname = "broken"\nsummary = "raises"\nerror = "^TypeError"'
    assert verdict(declarations, "lamb/mlp", change=lambda _: Crash(message)).status == status


@pytest.mark.parametrize(
    "pattern", [".*", ".", ".+", "(?s).*", "Error", r"\w+", "^", "TypeError|", "(Key|Type)Error"]
)
def test_a_pattern_that_fits_any_error_is_inconclusive(verdict, pattern):
    result = verdict(f"{NAMED}error = '{pattern}'", "lamb/mlp", change=lambda _: Crash("TypeError: no lr"))
    assert result.status == "inconclusive"
    assert "fits any error" in result.message
    assert "TypeError: no lr" in result.message


@pytest.mark.parametrize("pattern", [".*", "could not be judged", "IndexError"])
def test_no_pattern_excuses_an_exception_of_the_judge(verdict, pattern):
    result = verdict(f"{NAMED}error = '{pattern}'", "sgd/mlp", change=lambda _: ())
    assert (result.status, result.known_bugs) == ("error", ())
    assert "could not be judged: IndexError" in result.message


def all_nan(record):
    def spoilt(arrays):
        return {name: np.full_like(x, np.nan) for name, x in arrays.items()}

    for number, step in enumerate(record[0].steps, start=1):
        result = {"loss": np.nan, "output": step.result.output * np.nan, "grads": spoilt(step.result.grads)}
        record = with_step(record, number, result, {"params": spoilt(step.state.params)})
    return record


@pytest.mark.parametrize(
    "entry",
    [
        'tensors = ["*"]',
        'tensors = ["*"]\nspoils_later_steps = true',
        'tensors = ["*"]\nerror = ".*"',
        'error = ".*"',
        'tensors = ["*"]\nwithin = 1e300\ncases = ["*/mlp"]',
        'tensors = ["*"]\nsymptom = "float32"',
        'tensors = ["*"]\nsymptom = "unchanged"',
        'tensors = ["*/*"]\nsymptom = "garbage"\ncases = ["*/mlp"]\nspoils_later_steps = true',
    ],
)
@pytest.mark.parametrize("name", ["sgd/mlp", "adamw/mlp"])
def test_a_backend_that_is_all_nan_fails_under_any_wildcard(verdict, entry, name):
    assert verdict(NAMED + entry, name, change=all_nan).status == "fail"


def test_a_bug_without_a_symptom_is_inconclusive(verdict):
    result = verdict(NAMED + 'tensors = ["buffer/*"]', "model/convnet", "running-statistics-stuck")
    assert result.status == "inconclusive"
    assert result.message.startswith("the known bug stuck states no symptom")


def test_a_bug_without_a_symptom_excuses_no_nan_in_a_later_step(verdict):
    def nan_later(record):
        return with_step(record, 2, result={"loss": np.nan})

    entry = NAMED + 'tensors = ["buffer/*"]\nspoils_later_steps = true'
    assert verdict(entry, "model/convnet", "running-statistics-stuck", change=nan_later).status == "fail"


@pytest.mark.parametrize(
    ("entry", "name", "fault", "status"),
    [
        ('fault = "running-statistics-twice"', "batchnorm/rows", "running-statistics-twice", "known"),
        ('fault = "running-statistics-twice"', "batchnorm/rows", "running-statistics-stuck", "fail"),
        ('tensors = ["*"]\nsymptom = "unchanged"', "sgd/mlp", "vector-tail-skipped", "known"),
        ('tensors = ["*"]\nsymptom = "unchanged"', "sgd/mlp", "step-applied-twice", "fail"),
        ('tensors = ["grad/*"]\nwithin = 1.1', "sgd/mlp", "gradients-doubled", "known"),
        ('tensors = ["grad/*"]\nwithin = 0.9', "sgd/mlp", "gradients-doubled", "fail"),
        ('tensors = ["param/*"]\nwithin = 1.1', "sgd/mlp", "step-applied-twice", "known"),
        ('tensors = ["param/*"]\nwithin = 0.9', "sgd/mlp", "step-applied-twice", "fail"),  # of the change
        ('tensors = ["grad/*"]\nwithin = 2\nelements = 1', "sgd/mlp", "last-gradient-element-lost", "known"),
        ('tensors = ["grad/*"]\nwithin = 2\nelements = 1', "sgd/mlp", "gradients-doubled", "fail"),
        (
            'tensors = ["grad/*"]\nwithin = 2\nrows = [0]',
            "operator/embedding",
            "embedding-row-zero-frozen",
            "known",
        ),
        ('tensors = ["grad/*"]\nwithin = 2\nrows = [0]', "operator/embedding", "duplicate-ids-lost", "fail"),
        ('tensors = ["*"]\nsymptom = "float32"', "float64/mlp", "tf32-products", "fail"),
        ('tensors = ["*"]\nsymptom = "float32"', "sgd/mlp", "step-applied-twice", "fail"),
    ],
)
def test_a_bug_excuses_only_what_it_describes(verdict, entry, name, fault, status):
    assert (
        verdict(f'{NAMED}{entry}\ncases = ["{name}"]', name, fault, change=in_its_dtype(name)).status
        == status
    )


def in_its_dtype(name):
    def widened(record):
        for number, step in enumerate(record[0].steps, start=1):
            params = {name: x.astype(float) for name, x in step.state.params.items()}
            record = with_step(
                record, number, {"output": step.result.output.astype(float)}, {"params": params}
            )
        return record

    return widened if name.startswith("float64") else lambda record: record


def test_a_float64_case_that_is_as_good_as_float32_has_that_symptom(verdict):
    arguments = {"name": "float64/mlp", "change": in_its_dtype("float64/mlp")}
    assert verdict("", **arguments).status == "fail"
    assert verdict(NAMED + 'tensors = ["*"]\nsymptom = "float32"', **arguments).status == "known"


def test_a_bug_with_a_fault_shows_how_far_from_right_it_is(verdict):
    result = verdict(
        NAMED + 'fault = "running-statistics-twice"', "batchnorm/rows", "running-statistics-twice"
    )
    assert (result.stage, result.stages["buffers"].ok, result.conventions) == ("buffers", False, ())


def test_a_release_that_drops_one_of_two_conventions_still_holds(verdict):
    both = CONVENTION + CONVENTION.replace("rmsprop-eps-inside-root", "rmsprop-rate-inside-momentum")
    result = verdict(both, "rmsprop/momentum", "rmsprop-rate-inside-momentum")
    assert (result.status, result.stale) == ("convention", ("convention rmsprop-eps-inside-root",))


def test_a_convention_of_rounding_is_needed_only_where_the_plain_bound_fails(verdict):
    declared = (
        CONVENTION.replace("rmsprop-eps-inside-root", "norm-one-pass-variance") + 'remedy = "two passes"'
    )
    large, small = (
        verdict(declared, f"layernorm/{name}", "norm-one-pass-variance") for name in ("large-mean", "rows")
    )
    assert (large.status, small.status, small.stale) == ("convention", "pass", ())
    assert large.conventions[0].endswith("; remedy: two passes")


def test_a_file_saved_on_windows_works(verdict):
    declarations = "\ufeff" + BUG.replace("stay", "不动").replace("\n", "\r\n")
    assert verdict(declarations, "model/convnet", "running-statistics-stuck").known_bugs == (
        "stuck: statistics 不动",
    )


@pytest.mark.parametrize(
    ("declarations", "cause"),
    [
        (CONVENTION.replace("root", "rot"), "did you mean 'rmsprop-eps-inside-root'"),
        (BUG.replace("tensors", "tensor"), "did you mean 'tensors'"),
        (BUG + 'when = ["batchnrom"]', "did you mean 'batchnorm'"),
        (BUG + 'backend = "troch"', "did you mean 'torch'"),
        (BUG + 'modes = ["compield"]', "did you mean 'compiled'"),
        (BUG + 'cases = ["adamw/mpl"]', "did you mean 'adamw/mlp'"),
        (BUG + 'versions = "2.13 or later"', "should look like"),
        (BUG + 'versions = "2.13"', "should look like"),
        (BUG + 'error = "("', "no regular expression"),
        ('[[bug]]\nname = "all"\nsummary = "anything"', "must name its `tensors` or its `error`"),
        ("[[bug]\n", "line 1"),
        (NAMED + 'fault = "running-statistic-stuck"', "did you mean 'running-statistics-stuck'"),
        (BUG + 'fixed.numpy = "soon"', "is no version"),
        (BUG + "within = inf", "finite number above 0"),
        (BUG + "spoils_later_steps = true", "needs `symptom = .garbage.`"),
        (NAMED + 'error = "^Type"\nwithin = 1', "must name the `tensors`"),
        (NAMED + 'tensors = ["grad/*"]\nelements = 1', "must say how its `tensors` are wrong"),
        (NAMED + 'tensors = ["*"]\nsymptom = "garbage"\nwhen = ["sgd"]', "leaves nothing to judge"),
        (NAMED + 'tensors = ["grad/*"]\nsymptom = "garbage"', "say with `when` or `cases`"),
        (NAMED + 'tensors = ["param/*"]\nsymptom = "garbage"\ncases = ["*/*"]', "garbage in most cases"),
        (NAMED + 'tensors = ["param/*"]\nsymptom = "garbage"\nwhen = ["!lstm"]', "garbage in most cases"),
        (NAMED + 'tensors = ["*"]\nwithin = 5', "errors of 500% in most cases"),
        (BUG.replace("unchanged", "Unchanged"), "did you mean 'unchanged'"),
        (BUG.replace("[[bug]]", "[bug]"), "two brackets"),
    ],
)
def test_a_mistake_in_the_file_is_named(verdict, declarations, cause):
    with pytest.raises(InputError, match=cause):
        verdict(declarations, "adamw/mlp")


def test_strict_exits_1_on_a_known_bug(tmp_path):
    pytest.importorskip("torch")
    run = ("run", "torch", "--mode", "foreach", "-k", "sgd/nesterov", "--out", tmp_path)
    assert conformance(*run).returncode == 0
    assert conformance(*run, "--strict").returncode == 1


def test_the_declarations_in_the_manual_are_accepted(tmp_path):
    (tmp_path / "ours.toml").write_text(blocks("docs/running.md", "toml")[0], "utf-8")
    run = conformance("run", "numpy", "-k", "adamw/mlp", "--known-bugs", "ours.toml", cwd=tmp_path)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("scope", "warning"),
    [
        ('backend = "NumPy"', "unknown backend 'NumPy'; did you mean 'numpy'?"),
        ('backend = "TORCH*"', "did you mean 'torch'?"),
        ('backend = "elsewhere"', "unknown backend 'elsewhere'; choose from"),
        ('cases = ["nothing/*"]', "unknown case 'nothing/*'"),
        ("cases = []", "matches nothing"),
        ('versions = "pytorch>=2"', "unknown package 'pytorch'; did you mean 'torch'?"),
    ],
)
def test_a_scope_that_matches_nothing_gets_a_warning(scope, warning, tmp_path):
    (path := tmp_path / "ours.toml").write_text(BUG + scope, "utf-8")
    (said,) = Engine("numpy", known_bugs=path).warnings
    assert warning in said


def test_a_tensor_without_its_kind_gets_a_warning(tmp_path):
    (path := tmp_path / "ours.toml").write_text(BUG.replace("buffer/bn.*", "fc1.bias"), "utf-8")
    (said,) = Engine("numpy", known_bugs=path).warnings
    assert "'param/fc1.bias'" in said


def test_a_run_prints_the_warning_and_goes_on(tmp_path):
    (tmp_path / "ours.toml").write_text(BUG + 'backend = "NumPy"', "utf-8")
    run = conformance("run", "numpy", "-k", "sgd/mlp", "--known-bugs", "ours.toml", cwd=tmp_path)
    assert (run.returncode, run.stderr[:19]) == (0, "warning: ours.toml:")
