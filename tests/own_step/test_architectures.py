"""No false alarm on models that others wrote, with dropout on."""

import pytest

import conformance

pytest.importorskip("transformers")
from architectures import HELD_OUT, TUNED, arguments

QUICK = {("gpt2", "float32"), ("bert", "bf16"), ("t5", "float32"), ("mixtral", "bf16"), ("resnet", "float32")}


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(
            name, precision, marks=pytest.mark.slow if (name, precision) in QUICK else pytest.mark.full
        )
        for name in TUNED + HELD_OUT
        for precision in ("float32", "bf16")
    ],
)
def test_a_correct_step_passes(name, precision):
    conformance.verify_step(**arguments(name, precision)).assert_ok()
