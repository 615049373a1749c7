"""CTC, fp8 and the other operations, against what can be worked out in another way."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from harness import judged

from conformance import spec
from conformance.cases import catalogue, operations
from conformance.errors import InputError
from conformance.oracle import ctc, fp8
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.expect.step import Key, StepStart, expect_forward_backward
from conformance.oracle.formula import replacing
from conformance.oracle.step import simulate
from conformance.oracle.tensor import constant
from conformance.spec.inputs import generate
from conformance.spec.needs import CHAINS, unmet


@pytest.mark.parametrize(
    "target", [[1, 1, 0, 0], [2, 1, 2, -1], [0, 0, -1, -1], [1, 2, 2, 0], [1, 1, -1, -1]]
)
def test_ctc_sums_over_every_path_that_spells_the_labels(target):
    logits = np.random.RandomState(0).standard_normal((4, 3))
    p, labels = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), [x for x in target if x > 0]
    likelihood = sum(
        p[range(len(path)), path].prod()
        for path in itertools.product(range(3), repeat=4 - target.count(-1))
        if [x for x, _ in itertools.groupby(path) if x] == labels
    )
    terms, _ = ctc.ctc(spec.CTC(zero_infinity=True), constant(logits[None], Arithmetic()), np.array([target]))
    assert terms.numpy().item() == pytest.approx(-np.log(likelihood or 1) / max(len(labels), 1), rel=1e-12)


@pytest.mark.parametrize("name", ["loss/ctc", "loss/ctc-impossible"])
def test_ctc_batches_have_repeats_empty_targets_and_unequal_lengths(name):
    case = catalogue()[name]
    for batch in generate(case).batches:
        target = np.concatenate([micro.arrays["target"] for micro in batch.micro_batches])
        is_label, frames = (target >= 0) & (target != case.loss.blank), (target >= 0).sum(1)
        repeats = (is_label[:, 1:] & (np.diff(target) == 0)).sum(1)
        assert repeats.any()
        assert 0 in is_label.sum(1)
        assert len(set(frames)) > 1
        assert (is_label.sum(1) + repeats > frames).any() == case.loss.zero_infinity


@pytest.mark.parametrize(
    ("form", "dtype"), [(fp8.E4M3, ml_dtypes.float8_e4m3fn), (fp8.E5M2, ml_dtypes.float8_e5m2)]
)
def test_fp8_rounds_as_the_format_does_at_and_between_all_codes(form, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    codes = np.unique(codes[np.isfinite(codes)])
    middles = (codes[1:] + codes[:-1]) / 2
    values = np.concatenate([codes, middles, *(np.nextafter(middles, np.float32(x)) for x in (-1e9, 1e9))])
    assert codes.max() == form.largest
    for arithmetic in (Arithmetic(), Arithmetic(dtype="float32")):
        rounded = fp8.nearest_code(form, constant(values, arithmetic)).numpy()
        np.testing.assert_array_equal(rounded, values.astype(dtype).astype(np.float32))


def test_a_weight_between_two_codes_may_tip_either_way_and_widens_only_its_own_outputs():
    model = (spec.Fp8Linear("fc", 16, 16, bias=False),)
    case = spec.Case(
        name="", model=model, data=spec.Data((16, 16)), loss=spec.MSE(), optimizer=spec.SGD(lr=0.1), steps=1
    )
    inputs = generate(case)
    weight = inputs.state.params["fc.weight"].copy()
    weight[0, 0] = np.abs(weight).max() / 448 * 100  # the codes are 96 and 104
    inputs = replace(inputs, state=replace(inputs.state, params={"fc.weight": weight}))

    def run(off):
        with replacing({fp8.scale_for: lambda form, x: fp8.scale_for.original(form, x) * (1 + off)}):
            return simulate(case, inputs, Arithmetic(dtype="float32"))

    down, up = run(-(2.0**-22)), run(2.0**-22)
    assert np.abs(down[0].steps[0].result.output - up[0].steps[0].result.output).max() > 0.01
    assert not judged(case, inputs, down).failures
    assert not judged(case, inputs, up).failures
    assert judged(case, inputs, run(0.01)).failures
    start = StepStart(case, [inputs.state], inputs.batches[0])
    sigma = expect_forward_backward(start, end_to_end=False, bounded=True)[Key(0, "forward", "output")].sigma
    assert sigma[:, 1:].max() < 1e-5


def test_an_adapter_is_given_none_of_these_unless_it_asks():
    assert [case.name for case in operations.cases() if not unmet(case, CHAINS)] == []


def with_loss(loss, *shape):
    model = (spec.Linear("fc", shape[-1], shape[-1]),)
    return spec.Case(name="", model=model, data=spec.Data(shape), loss=loss, optimizer=spec.SGD(lr=0.1))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: spec.Resize((3,), "nearest", align_corners=True), "agreed meaning"),
        (lambda: spec.Gather((0, 5)).output_shape((2, 5)), "past the end"),
        (lambda: spec.Scatter((0, 3), 3), "index 3 is past the end"),
        (lambda: spec.Scatter((0, 1), 3).output_shape((2, 5)), "cannot take an input"),
        (lambda: spec.GridSample().output_shape([(2, 3, 4, 4), (2, 2, 4, 4)]), "rows, columns, 2"),
        (lambda: spec.Embedding("table", 3, 2, padding_idx=3), "none of the 3 rows"),
        (lambda: spec.Table("table", 3, 2, "max", sparse=True), "max pooling"),
        (lambda: with_loss(spec.CTC(), 2, 5), "frames, classes"),
        (lambda: with_loss(spec.CTC(blank=5), 2, 4, 5), "with the blank"),
        (lambda: with_loss(spec.CTC(), 2, 5000, 5), "over the limit"),
        (lambda: with_loss(spec.Triplet(), 2, 4, 5), "batch, 3, width"),
        (lambda: with_loss(spec.MultiMargin(class_weights=(1.0, 2.0)), 2, 5), "2 class weights for 5"),
    ],
)
def test_what_makes_no_sense_is_refused_with_its_cause(build, cause):
    with pytest.raises(InputError, match=cause):
        build()
