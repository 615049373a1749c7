"""Valid steps that no shared case has, on PyTorch."""

import pytest

from conformance import spec as s
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import Job
from conformance.runner.workers.serve import attempt
from conformance.spec.inputs import generate

pytest.importorskip("torch")

FC = s.Linear("fc", 4, 3)
PLAIN = {"model": (FC,), "data": s.Data((5, 4)), "loss": s.MSE(), "optimizer": s.SGD(lr=0.1), "steps": 1}
FRESH = s.Start(steps_done=0)

# By a part of the reason: the mode, and how the case differs from the plain one
REFUSED = {
    "unscale FP16 gradients": ("eager", {"precision": "fp16", "scaler": s.LossScaler(scale=8.0)}),
    "more than 1 value per channel": (
        "eager",
        {"model": (s.GroupNorm("norm", 4, groups=4),), "data": s.Data((1, 4))},
    ),
    "an optimizer that has no gradients": (
        "eager",
        {
            "model": (FC, s.Unused(s.Linear("spare", 1, 1))),
            "groups": (s.Group("spare.*", s.Adam(lr=0.1)),),
            "scaler": s.LossScaler(),
        },
    ),
}
RIGHT = {
    "SparseAdam's count": {
        "model": (s.Embedding("table", 9, 4, sparse=True),),
        "optimizer": s.SparseAdam(lr=0.1),
        "precision": "float64",
    },
    "strided experts": {"model": (s.Experts("moe", 4, 4, experts=2, top_k=1),), "layout": "strided"},
    "an overflow in a sparse gradient": {
        "model": (s.Embedding("table", 9, 4, sparse=True),),
        "scaler": s.LossScaler(),
        "injections": (s.Injection(1, "table.weight"),),
    },
}
BUGS = {
    "batchnorm-ambiguous-layout": (
        "eager",
        {"model": (s.BatchNorm("norm", 4), s.Transpose(1, 3), FC), "data": s.Data((2, 4, 1, 5))},
    ),
    "layernorm-sums-in-16-bits": (
        "eager",
        {"model": (s.LayerNorm("norm", 4),), "data": s.Data((1024, 4)), "precision": "bf16"},
    ),
    "embedding-sums-in-16-bits": (
        "eager",
        {"model": (s.Embedding("table", 2, 4),), "data": s.Data((512, 4)), "precision": "bf16"},
    ),
    "groupnorm-one-pass-variance": (
        "eager",
        {
            "model": (s.GroupNorm("norm", 4, groups=2),),
            "data": s.Data((2, 4, 5, 5), mean=30.0, scale=0.1),
            "layout": "channels-last",
        },
    ),
    "foreach-nesterov-gradient": (
        "foreach",
        {
            "optimizer": s.SGD(lr=0.1, momentum=0.9, nesterov=True, maximize=True),
            "groups": (s.Group("fc.bias", s.SGD(lr=0.1, momentum=0.9, nesterov=True)),),
        },
    ),
    "muon-normalises-momentum": (
        "eager",
        {
            "model": (s.Linear("fc", 4, 3, bias=False),),
            "optimizer": s.Muon(lr=0.1, nesterov=False),
            "precision": "bf16",
        },
    ),
    "smoothed-loss-overflows": (
        "eager",
        {
            "model": (s.Linear("fc", 4, 256),),
            "data": s.Data((64, 4)),
            "loss": s.CrossEntropy(label_smoothing=0.1),
            "precision": "fp16",
        },
    ),
    "fused-strided-parameter": ("fused", {"layout": "strided", "ema": s.EMA(decay=0.9)}),
    "batchnorm-strided-weight": ("eager", {"model": (s.BatchNorm("norm", 4),), "layout": "strided"}),
    "lbfgs-gradient-view": ("eager", {"optimizer": s.LBFGS(lr=0.1), "layout": "transposed"}),
    "unscale-in-float32": ("eager", {"precision": "float64", "scaler": s.LossScaler(scale=1000.0)}),
    "adagrad-group-accumulator": (
        "eager",
        {
            "optimizer": s.Adagrad(lr=0.1),
            "groups": (s.Group("fc.bias", s.Adagrad(lr=0.1, initial_accumulator_value=0.1)),),
            "start": FRESH,
        },
    ),
}


def result_of(mode, settings):
    """In this process, since a worker is replaced after each exception."""
    engine, case = Engine("torch"), s.Case(name="corner", **PLAIN | settings)
    job = Job(case, generate(case), mode)
    errors = [bug.error for bug in engine.declared(job).bug if bug.error]
    return engine.verdict(job, attempt(engine.adapter, "cpu", job, errors), None, seeks_causes=False)


@pytest.mark.parametrize("name", RIGHT)
def test_the_adapter_translates(name):
    result = result_of("eager", RIGHT[name])
    assert result.status == "pass", result.summary()


@pytest.mark.parametrize("reason", REFUSED)
def test_what_torch_refuses_is_unsupported(reason):
    result = result_of(*REFUSED[reason])
    assert result.status == "unsupported"
    assert reason in result.message


@pytest.mark.parametrize("name", BUGS)
def test_a_declaration_covers_all_that_its_bug_does(name):
    result = result_of(*BUGS[name])
    assert result.status == "known", result.summary()
    assert name in result.summary()
