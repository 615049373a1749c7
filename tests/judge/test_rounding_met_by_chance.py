"""Correct steps of shapes that the catalogue lacks, each with a rounding or a corner of its own."""

import numpy as np
import pytest
from components import result_of

from conformance import spec as s
from conformance.adapters.torch import ADAPTER
from conformance.judge import judge_all
from conformance.results.finding import Place

pytest.importorskip("torch")

FRESH = s.Start(steps_done=0)
ONE_FEATURE = s.GroupNorm("groupnorm0a", 1, groups=1, eps=1e-3)
WIDE = s.Linear("fc", 1, 4225)


def case(*model, shape=(4, 3), data=None, loss=None, optimizer=None, **more):
    arguments = {"model": model or (s.Linear("fc", 3, 2),), "data": data or s.Data(shape), "steps": 2}
    return arguments | {"loss": loss or s.MSE(), "optimizer": optimizer or s.SGD(lr=0.1)} | more


def sparse(*after, rows=20, **more):
    return case(s.Embedding("table", rows, 4, sparse=True), *after, **more)


CASES = {
    "a micro-batch of empty bags": case(
        s.EmbeddingBags((s.Table("table", 5, 2, longest=1),)), data=s.Data((6, 3), micro_batches=(1,) * 6)
    ),
    "ctc with many classes": case(
        s.Conv("conv", 7, 28, (2,), padding=1, groups=7), shape=(1, 7, 64), loss=s.CTC(), steps=30
    ),
    "nesterov on a sparse table": sparse(
        optimizer=s.SGD(lr=0.1, momentum=0.9, nesterov=True), resume=s.Resume()
    ),
    "steps of half a last place": case(
        s.Attention("attention", 256, 1), data=s.Data((1, 2, 256), mean=3.0), precision="float64", steps=3
    ),
    "a clip's limit in bf16": case(clip=s.ClipValue(0.1), precision="bf16"),
    "a clip that few elements reach": case(WIDE, shape=(1, 1), clip=s.ClipValue(0.002)),
    "rprop's limit in bf16": case(optimizer=s.Rprop(lr=0.5, max_step=0.1), precision="bf16"),
    "squares that underflow": case(
        optimizer=s.Adam(lr=0.1, eps=1e-3), clip=s.ClipNorm(0.01), precision="fp16", start=FRESH
    ),
    "signs that underflow": case(
        s.Linear("fc", 1, 512), shape=(4, 1), optimizer=s.Rprop(lr=0.1), precision="fp16", start=FRESH
    ),
    "gradients that underflow": case(
        s.Scale(0.01), s.Linear("fc", 3, 2), s.Scale(1e-5), precision="fp16-autocast"
    ),
    "asgd from a warm-up": case(optimizer=s.ASGD(lr=0.1), schedule=s.Warmup(2, 0.5), start=FRESH),
    "rprop from a warm-up": case(optimizer=s.Rprop(lr=0.1), schedule=s.Warmup(2, 0.5), start=FRESH),
    "many periods of a cosine": case(schedule=s.Cosine(2), precision="float64", start=s.Start(1000)),
    "windows of padding alone": case(s.Conv("conv", 2, 2, (1,), stride=2, padding=1), shape=(3, 2, 1)),
    "maxima that rounding ties": case(
        s.Sigmoid(),
        s.Sigmoid(),
        s.MaxPool((3, 4), 1),
        s.Linear("fc", 1, 2),
        data=s.Data((3, 1, 129, 4), mean=3.0),
        precision="bf16",
    ),
    "an id read many times": case(s.Embedding("table", 2, 64), shape=(10, 25), precision="bf16"),
    "a sparse row read many times": sparse(rows=1, shape=(32, 16), optimizer=s.SGD(lr=1e-3)),
    "a row read to no effect": sparse(s.Slice(0, 1, axis=1), optimizer=s.SparseAdam(lr=0.1)),
    "a sparse table that is tied": sparse(s.Linear("head", 4, 20, tied_to="table")),
    "fewer examples than bags": case(
        s.EmbeddingBags((s.Table("table", 5, 2, distinct_bags=9),)), shape=(1, 3)
    ),
    "a clip with no gradient": case(s.Unused(s.Linear("fc", 3, 2)), s.Tanh(), clip=s.ClipNorm(1.0)),
    "huge scores in attention": case(
        s.Attention("attention", 3, 1), data=s.Data((2, 12, 3), scale=300.0), steps=1
    ),
    "a norm of two features": case(
        s.LayerNorm("norm", 2), s.Linear("fc", 2, 64), data=s.Data((512, 2), mean=30.0), steps=1
    ),
    "a mean square that underflows before the mean does": case(
        s.Linear("head", 3, 63),
        name="fuzz/7c6577d2f1",
        shape=(2, 3),
        optimizer=s.RMSprop(lr=0.1, eps=1e-3, centered=True),
        precision="fp16",
        start=FRESH,
        steps=3,
    ),
    "rows whose gradients underflow alike": case(
        ONE_FEATURE,
        s.Tanh(),
        s.Shared((ONE_FEATURE,)),
        s.Scatter((0,), size=2),
        s.Experts("experts3", width=2, hidden=6, experts=2),
        name="fuzz/fe375aecff",
        shape=(383, 1),
        loss=s.CrossEntropy(label_smoothing=0.1),
        precision="fp16",
        start=FRESH,
        steps=1,
    ),
    "huge scores that cancel": case(
        s.Scale(2.0),
        s.Attention("attention2", 9, 3, causal=True, padded=True),
        s.SoftCap(5.0),
        s.Linear("head", 9, 20),
        name="f/312-1771",
        data=s.Data((12, 16, 9), mean=3.0),
        optimizer=s.Adagrad(lr=0.5, eps=1e-3),
        start=FRESH,
    ),
    "a change of sign that underflows": case(
        s.Linear("fc", 3, 64), s.Scale(1e-4), optimizer=s.Rprop(lr=1e-3), precision="fp16", start=s.Start(1)
    ),
    "tokens for which all experts tie": case(
        s.Experts("experts1", width=1, hidden=1, experts=8, top_k=1, balance=0.01),
        name="f/312-9807",
        data=s.Data((2, 8, 1), whole_numbers=True),
        start=FRESH,
    ),
    "a change of sign that underflows in float32": case(
        s.Linear("fc", 3, 2), s.Scale(1e-25), optimizer=s.Rprop(lr=0.1), start=FRESH
    ),
    "a decay that cancels the gradient": case(
        s.Conv("conv0", 31, 48, (1,)),
        name="fuzz/e20b10f290",
        shape=(2, 31, 1),
        optimizer=s.Adam(lr=1e-3, weight_decay=0.1),
        precision="bf16",
        start=FRESH,
    ),
    "a margin over many classes": case(s.Linear("fc", 1, 4096), shape=(1, 1), loss=s.MultiMargin(), steps=8),
    "a constant through two normalisations": case(
        s.Embedding("table", 1, 1),
        s.BatchNorm("batchnorm0", 1),
        s.BatchNorm("batchnorm1", 1),
        name="fuzz/f00281524a",
        shape=(3, 1),
        start=FRESH,
    ),
    "maxima among values that earlier rounding has moved": case(
        s.Branches(
            ((), (s.Learned("gridsample0", (8, 8, 2)), s.Scale(4.0))), s.GridSample(padding="reflection")
        ),
        s.AdaptiveMaxPool((6, 4)),
        name="fuzz/22720666f5",
        data=s.Data((1, 6, 6, 12), whole_numbers=True),
        precision="bf16",
        start=FRESH,
        steps=1,
    ),
    "a sparse row whose terms cancel": case(
        s.EmbeddingBags((s.Table("table", 1, 1, longest=1, sparse=True),)),
        s.BatchNorm("norm", 2),
        shape=(17, 1),
        optimizer=s.Adagrad(lr=0.1),
        start=FRESH,
    ),
    "rows whose scale is that of eps": case(
        s.Linear("linear0", 1, 4),
        s.GroupNorm("groupnorm1", 4, groups=4),
        shape=(16384, 1),
        start=FRESH,
        steps=1,
        name="fuzz/58b22e05bb",
    ),
    "a gradient of whole numbers that underflows": case(
        s.Sigmoid(),
        s.Tanh(),
        s.Shared((s.Sigmoid(),)),
        s.Linear("head", 4, 4),
        data=s.Data((381, 4), mean=3.0, whole_numbers=True),
        precision="fp16",
        start=FRESH,
        steps=1,
        name="f/502-398",
    ),
    "copies whose gradients cancel": case(
        s.Gather((0, 0, 0), axis=3),
        s.RMSNorm("rmsnorm2", 3, eps=1e-3),
        shape=(2, 5, 1, 1),
        loss=s.CrossEntropy(label_smoothing=0.1, ignore_index=0),
        start=FRESH,
        name="v45",
    ),
    "a mean of squares that underflows to 0": case(
        s.EmbeddingBags(
            (s.Table("table", 65, 2, pooling="weighted", longest=1, distinct_bags=2, padding_idx=0),)
        ),
        s.Residual((s.GroupNorm("groupnorm0a", 20, eps=1e-3, groups=2),)),
        s.GELU(),
        data=s.Data((14, 18), scale=0.1),
        loss=s.Huber(delta=0.25),
        optimizer=s.RMSprop(lr=0.5, alpha=0.5, eps=1e-3),
        precision="fp16",
        start=FRESH,
        name="f/507a-1621",
    ),
    "a long fp8 product among float64": case(
        s.Fp8Linear("fc", 4095, 2, bias=False),
        s.Linear("head", 2, 3),
        shape=(3, 4095),
        precision="float64",
        name="v5",
    ),
    "a variance of repeated values": case(
        s.BatchNorm("batchnorm1", 7),
        s.Linear("head", 7, 4),
        data=s.Data((512, 7), whole_numbers=True),
        start=FRESH,
        name="v4",
    ),
    "equal squares after a large one": case(
        s.Attention("attention1", 63, 1),
        shape=(1, 1, 63),
        loss=s.MultiMargin(),
        optimizer=s.Adafactor(lr=0.1),
        start=FRESH,
        name="v3",
    ),
    "a sigmoid beyond float64's range": case(s.Scale(1e4), s.SiLU(), s.Scale(1e-4), s.Linear("fc", 3, 2)),
    "a normalisation ahead of another, at a large mean": case(
        s.Sigmoid(),
        s.GroupNorm("groupnorm2", 1),
        s.LayerNorm("layernorm4", 3),
        s.Linear("head", 3, 2),
        data=s.Data((2, 1, 4, 3), scale=0.1),
        loss=s.CrossEntropy(label_smoothing=0.1),
        optimizer=s.SGD(lr=0.5),
        start=FRESH,
        name="v31",
    ),
    "equal terms of a sparse momentum": case(
        s.EmbeddingBags((s.Table("table", 13, 3, longest=8, distinct_bags=2, sparse=True, padding_idx=0),)),
        shape=(7, 1),
        groups=(s.Group("table.weight", s.SGD(lr=0.1, momentum=0.5)),),
        schedule=s.StepDecay((1,)),
        start=FRESH,
        name="v11",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_passes(name):
    result = result_of(ADAPTER, s.Case(**{"name": name} | CASES[name]))  # the name decides the numbers
    assert result.status == "pass", result.summary()


@pytest.mark.parametrize(("sigma", "stages"), [(0.5, []), (0.1, ["gradient", "reference"])])
def test_a_right_gradient_of_the_other_sign_may_turn_the_reference_step(sigma, stages):
    def seen(stage, tensor, observed, expected, spread):
        return np.array([observed]), np.array([expected]), spread, Place(stage, tensor, 1), False

    judgement = judge_all(
        [
            seen("gradient", "grad/w", -1.0, 1.0, sigma),
            seen("update", "param/w", 0.1, 0.1, 1e-8),
            seen("reference", "param/w", 0.1, -0.1, 1e-8),
        ]
    ).with_gradients_as_found()
    assert [failure.stage for failure in judgement.failures] == stages
    assert "reference" in [x.stage for x in judgement.held_to({"param/w": np.array([0.7])}).failures]


@pytest.mark.parametrize(("value", "is_cut"), [("inf", False), ("nan", True)])
def test_a_broken_norm_reaches_the_other_optimizer(value, is_cut):
    """An infinite one clips its gradients to 0. NaN reaches its weights, and no later step can be right."""
    arguments = case(
        optimizer=s.Adam(lr=0.1),
        groups=(s.Group("fc.weight", s.SGD(lr=0.1, weight_decay=0.1)),),
        clip=s.ClipNorm(0.1),
        scaler=s.LossScaler(1000.0),
        injections=(s.Injection(1, "fc.bias", value),),
        resume=s.Resume(),
    )
    result = result_of(ADAPTER, s.Case(name="two", **arguments))
    assert result.status == "convention", result.summary()
    assert ("judged up to step 1" in result.evidence) == is_cut
