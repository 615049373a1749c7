import os

# Before NumPy loads. Every core has a test of its own, and a second thread would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# XLA's last stage of optimisation is half of what a small program costs. `nox -s full` leaves it on.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)

import pytest
from harness import conformance

from conformance.report.folders import read_runs


@pytest.fixture
def sound_run(tmp_path):
    """The results of `conformance run`, which must find nothing wrong and no declaration stale."""

    def run(*arguments):
        printed = conformance("run", *arguments, "--out", tmp_path / "results")
        assert printed.returncode == 0, printed.stdout[-6000:] + printed.stderr[-2000:]
        (outcome,) = read_runs([tmp_path / "results"])
        assert not [result.case for result in outcome.results if result.stale]
        return outcome.results

    return run


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    module.manual_seed(0)
    return module
