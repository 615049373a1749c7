import shutil
import subprocess
import sys

import pytest
from harness import check_here

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")
optimizers = pytest.importorskip("mlx.optimizers")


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
        ("params/groups-scheduled-adamw", set()),
        ("params/frozen-clipped-adamw", set()),
        ("params/tied-adamw", set()),
        ("skip/accumulated-adamw", set()),
        ("resume/schedule", set()),
        ("layout/strided-adam", set()),
        ("bf16-weights/momentum", set()),
        ("adamax/eps", {"no-bias-correction", "adamax-eps-outside"}),
        ("adafactor/decay", {"adafactor-decay-scaled"}),
        ("muon/full-precision", {"muon-decay-coupled"}),
    ],
)
def test_a_case_of_each_kind_holds(case, conventions):
    result = check_here("mlx", case)
    assert (result.status, names(result.conventions)) == (
        "convention" if conventions else "pass",
        conventions,
    )


@pytest.mark.parametrize(
    ("case", "reason"),
    [("rprop/mlp", "no Rprop"), ("adam/amsgrad", "no amsgrad"), ("scaler/sgd/mlp", "no loss scaler")],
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
    result = check_here("mlx", "adam/mlp")
    assert (result.status, result.stage, names(result.diagnosis)) == (
        "fail",
        "update",
        {"no-bias-correction"},
    )


def test_a_return_to_the_biased_running_variance_is_named(monkeypatch):
    if mx.__version__ == "0.32.0":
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
    assert sum(result.status != "unsupported" for result in sound_run("mlx")) >= 250
