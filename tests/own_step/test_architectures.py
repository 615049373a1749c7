"""No false alarm on models that others wrote, with dropout on."""

import pytest
from own_steps import assert_right, assert_undecided, assert_wrong

pytest.importorskip("transformers")
from architectures import HELD_OUT, TUNED, arguments

READ_THEIR_PADDING = {"siglip"}  # it pools the last position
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
    given = arguments(name, precision)
    if name in READ_THEIR_PADDING:
        assert_undecided(given, r'deliberate=\["padding"\]')
        given["deliberate"] = ["padding"]
    assert_right(given)


@pytest.mark.slow
def test_a_library_that_reads_its_padding_is_told_from_a_step_that_drops_the_mask():
    assert_undecided(arguments("siglip", "float32"), "padding")
    given = arguments("bert", "float32")
    assert_wrong(given | {"step": lambda run, x: given["step"](run, x | {"attention_mask": None})}, "padding")
