"""A verdict depends neither on the number of threads nor on the width of the CPU's vectors."""

import platform

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86's instruction sets"),
]

# Long sums, which threads and vectors split differently, and the kernels whose bugs sit in a vector loop.
SENSITIVE = "model/convnet or bf16-weights or fp16-weights or large or resume/into"
MACHINES = {
    "torch": [
        {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"},
        {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41"},
        {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"},
    ],
    "jax": [
        {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"},
        {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2"},
        {"XLA_FLAGS": "--xla_cpu_max_isa=AVX2"},
    ],
}
DEPENDS_ON_THE_CPU = "float16-needs-f16c"
BOTH_KERNELS = ["--mode", "eager", "--mode", "fused"]


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        pytest.param("torch", [*BOTH_KERNELS, "-k", SENSITIVE], id="torch-some"),
        pytest.param("torch", BOTH_KERNELS, marks=pytest.mark.full, id="torch"),
        pytest.param("jax", ["-k", f"{SENSITIVE} or model/"], marks=pytest.mark.full, id="jax"),
    ],
)
def test_each_case_keeps_its_status(backend, options, sound_run, monkeypatch):
    pytest.importorskip(backend)

    def run(variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return sound_run(backend, *options)

    here, *elsewhere = map(run, [{}, *MACHINES[backend]])
    for results in elsewhere:
        assert [
            (r.case, r.status, r.stale) for r, usual in zip(results, here, strict=True) if differs(r, usual)
        ] == []
    assert any(results != here for results in elsewhere), "no variable changed the arithmetic"


def differs(result, usual):
    declared = any(bug.startswith(DEPENDS_ON_THE_CPU) for bug in (*result.known_bugs, *usual.known_bugs))
    return (result.status, result.stale) != (usual.status, usual.stale) and not declared
