import shutil
import subprocess
import sys

import pytest
from harness import check_here
from packaging.version import Version

from conformance import spec
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import attempt
from conformance.spec.inputs import generate

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")
optimizers = pytest.importorskip("mlx.optimizers")

UNCORRECTED = {"no-bias-correction"}
LINEAR = spec.Linear("fc", 4, 3)


@pytest.fixture
def unfused():
    """Saves the C++ compiler's second for each activation."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def names(entries):
    return {entry.split(":")[0] for entry in entries}


def test_loading_the_adapter_loads_no_framework():
    check = "import sys, conformance.adapters.mlx; assert 'mlx' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize(
    ("case", "conventions"),
    [
        ("conv/transposed-strided", set()),
        ("conv/same-strided", set()),
        ("attention/rotary", set()),
        ("recurrent/gru", set()),
        ("loss/class-weights", set()),
        ("bags/mean-sgd", set()),
        ("params/groups-scheduled-adamw", UNCORRECTED),
        ("params/frozen-clipped-adamw", UNCORRECTED),
        ("params/tied-adamw", UNCORRECTED),
        ("skip/accumulated-adamw", UNCORRECTED),
        ("resume/schedule", UNCORRECTED),
        ("layout/strided-adam", UNCORRECTED),
        ("bf16-weights/momentum", set()),
        ("adamax/eps", {"no-bias-correction", "adamax-eps-outside"}),
        ("adafactor/decay", {"adafactor-decay-scaled"}),
        ("graph/vit", set()),
        ("graph/shared", set()),
        ("dropout/stochastic-depth", set()),
        ("attend/window", set()),
        ("experts/mixtral-packed", UNCORRECTED),
        ("muon/full-precision", {"muon-decay-coupled"}),
    ],
)
def test_a_case_of_each_kind_holds(case, conventions):
    result = check_here("mlx", case)
    assert (result.status, names(result.conventions)) == (
        "convention" if conventions else "pass",
        conventions,
    )


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize(
    ("case", "by_default", "remedied"),
    [
        ("adam/mlp", UNCORRECTED, set()),
        ("adamw/fresh", UNCORRECTED, set()),
        ("groupnorm/images", {"groupnorm-interleaved"}, set()),
        ("adafactor/rate-above-schedule", {"adafactor-rate-ignored"}, {"adafactor-rate-uncapped"}),
    ],
)
def test_a_default_is_a_convention_that_its_remedy_removes(case, by_default, remedied):
    first, second = check_here("mlx", case), check_here("mlx", case, "remedied")
    assert (first.status, names(first.conventions)) == ("convention", by_default)
    assert "; remedy: pass" in first.conventions[0]
    assert (second.status, names(second.conventions)) == ("convention" if remedied else "pass", remedied)


def check_own(layer, shape, mode="eager", **fields):
    fields = {"loss": spec.MSE(), "optimizer": spec.SGD(lr=0.1), "steps": 1} | fields
    case = spec.Case(name="own", model=(layer,), data=spec.Data(shape), seed=1, **fields)
    engine, job = Engine("mlx"), Job(case, generate(case), mode)
    engine.adapter.open_device("cpu")
    return engine.verdict(job, attempt(engine.adapter, "cpu", job), None)


@pytest.mark.skipif(Version(mx.__version__) < Version("0.32.1"), reason="it rounds every Python number")
@pytest.mark.parametrize("schedule", [None, spec.Warmup(9, 0.1)])
def test_a_float64_rate_is_a_bug_that_its_remedy_removes(schedule):
    first, second = (
        check_own(LINEAR, (5, 4), mode, precision="float64", schedule=schedule)
        for mode in ("eager", "remedied")
    )
    assert (first.status, names(first.known_bugs), second.status) == ("known", {"float64-rate"}, "pass")


def test_the_float64_bugs_excuse_no_more_than_float32s_rounding(monkeypatch):
    right = optimizers.SGD.apply_single
    monkeypatch.setattr(optimizers.SGD, "apply_single", lambda self, g, *rest: right(self, g * 1.001, *rest))
    assert check_own(LINEAR, (5, 4), precision="float64").status == "fail"


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize(
    ("layer", "shape", "fields", "status"),
    [
        (spec.BatchNorm("norm", 4, frozen=True), (3, 4, 3, 4, 3), {}, "pass"),
        (spec.GroupNorm("norm", 4, groups=2), (3, 4, 7), {}, "convention"),
        (spec.Conv("conv", 4, 4, (3,), groups=2), (3, 4, 7), {}, "pass"),
        (spec.GRU("gru", 3, 4), (4, 5, 3), {"resume": spec.Resume(), "steps": 2}, "pass"),
        (spec.RMSNorm("norm", 4), (3, 4), {"precision": "float64"}, "known"),
        (spec.Attention("attention", 4, 2), (3, 5, 4), {"precision": "float64"}, "known"),
        (LINEAR, (5, 4), {"precision": "float64", "optimizer": spec.Adafactor(lr=0.01)}, "known"),
        (LINEAR, (5, 4), {"optimizer": spec.RMSprop(lr=0.1, eps=0.0)}, "unsupported"),
        (LINEAR, (5, 4), {"loss": spec.CrossEntropy(label_smoothing=1.0)}, "unsupported"),
    ],
)
def test_cases_outside_the_catalogue(layer, shape, fields, status):
    assert check_own(layer, shape, **fields).status == status


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("rprop/mlp", "no Rprop"),
        ("experts/bf16-weights", "float32 only"),
        ("adam/amsgrad", "no amsgrad"),
        ("scaler/sgd/mlp", "no loss scaler"),
    ],
)
def test_what_mlx_lacks_is_named(case, reason):
    result = check_here("mlx", case)
    assert result.status == "unsupported"
    assert reason in result.message


def test_a_bug_in_mlx_shows_through_the_adapter(monkeypatch):
    right = optimizers.Adam.apply_single

    def uncorrected(self, *arguments):
        self.bias_correction = False
        return right(self, *arguments)

    monkeypatch.setattr(optimizers.Adam, "apply_single", uncorrected)
    result = check_here("mlx", "adam/mlp", "remedied")
    assert (result.status, result.stage, names(result.diagnosis)) == (
        "fail",
        "update",
        {"no-bias-correction"},
    )


def test_a_return_to_the_biased_running_variance_is_named(monkeypatch):
    if Version(mx.__version__) < Version("0.32.1"):
        pytest.skip("this version is declared to track the biased variance")
    right = nn.BatchNorm._calc_stats
    monkeypatch.setattr(nn.BatchNorm, "_calc_stats", lambda self, x, ddof=0: right(self, x))
    result = check_here("mlx", "batchnorm/rows")
    assert (result.stage, names(result.diagnosis)) == ("buffers", {"biased-running-variance"})


@pytest.mark.skipif(not shutil.which("g++"), reason="MLX fuses CPU kernels with g++")
def test_the_compiled_mode_counts_its_fused_kernels():
    result = check_here("mlx", "linear/no-bias", "compiled")
    assert result.status == "pass"
    assert "fused kernels" in result.evidence


@pytest.mark.usefixtures("unfused")
def test_the_compiled_mode_is_inconclusive_if_nothing_is_fused():
    result = check_here("mlx", "linear/no-bias", "compiled")
    assert result.status == "inconclusive"
    assert "fused no kernel" in result.message


@pytest.mark.full
def test_every_case_holds(sound_run):
    assert sum(result.status != "unsupported" for result in sound_run("mlx", "--all")) >= 280
