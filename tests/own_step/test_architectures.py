"""No false alarm on models that others wrote, with dropout on."""

import pytest
from verdicts import assert_right, assert_undecided, assert_wrong

pytest.importorskip("transformers")
from architectures import HELD_OUT, TUNED, arguments

# SigLIP pools the last position, which is padding. SwiftFormer has a fault.
DECLARED = {"siglip": ["padding"], "swiftformer": ["*.w_g"]}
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
    assert_right(arguments(name, precision) | {"deliberate": DECLARED.get(name, [])})


@pytest.mark.full
def test_swiftformers_softmax_over_one_element():
    assert_wrong(arguments("swiftformer", "float32"), "attn.w_g is dead")


@pytest.mark.slow
def test_a_library_that_reads_its_padding_is_told_from_a_step_that_drops_the_mask():
    assert_undecided(arguments("siglip", "float32"), "padding")
    given = arguments("bert", "float32")
    assert_wrong(given | {"step": lambda run, x: given["step"](run, x | {"attention_mask": None})}, "padding")
