"""The loop around the optimizer."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from conformance import spec
from conformance.cases.nets import CONVNET, MLP, PLAIN_CONV, SPARSE, Net
from conformance.cases.optimizers import CONFIGURATIONS, FRESH, net_for
from conformance.spec import Case, Data, Start
from conformance.spec.base import kind

_MOMENTUM = spec.SGD(lr=0.1, momentum=0.9, weight_decay=0.1)
_ADAMW = spec.AdamW(lr=0.01, weight_decay=0.1)
_UNEVEN = Data((15, 7), micro_batches=(6, 4, 5))
_TOKENS = Net(
    (spec.Embedding("table", 11, 7), spec.Tanh(), spec.Linear("head", 7, 11, tied_to="table")), Data((8, 4))
)


def cases() -> Iterator[Case]:
    for optimizer in (_MOMENTUM, _ADAMW):
        for case in (*_parameters(optimizer), *_rates_and_clips(), *_accumulation()):
            yield replace(case, name=f"{case.name}-{kind(optimizer)}", optimizer=optimizer)
    yield from _sparse()
    yield from _layouts_and_resumes()
    yield from _phases()
    yield from _mixtures()
    yield from _averages()


def _parameters(optimizer: spec.SGD | spec.AdamW) -> Iterator[Case]:
    groups = (
        spec.Group("*.bias", replace(optimizer, weight_decay=0.0)),
        spec.Group("fc2.*", replace(optimizer, lr=optimizer.lr * 3)),
    )
    yield MLP.case("params/groups", optimizer=optimizer, groups=groups)
    yield MLP.case(
        "params/groups-scheduled", optimizer=optimizer, groups=groups, schedule=spec.Warmup(8, 0.25)
    )
    yield MLP.case("params/frozen", frozen=("fc1.weight", "fc2.bias"))
    yield MLP.case("params/frozen-clipped", frozen=("fc2.weight",), clip=spec.ClipNorm(0.1))
    yield MLP.case("params/unused", model=(*MLP.model, spec.Unused(spec.Linear("idle", 3, 6))))
    yield _TOKENS.case("params/tied")


def _rates_and_clips() -> Iterator[Case]:
    yield MLP.case("schedule/warmup", schedule=spec.Warmup(2, 0.25), start=FRESH, steps=4)
    yield MLP.case("schedule/step", schedule=spec.StepDecay((2, 4), gamma=0.3))
    yield MLP.case("schedule/cosine", schedule=spec.Cosine(9, final_lr=0.002))
    yield MLP.case("schedule/cosine-past-end", schedule=spec.Cosine(3, final_lr=0.002))
    yield MLP.case("clip/norm", clip=spec.ClipNorm(0.1))
    yield MLP.case("clip/norm-not-reached", clip=spec.ClipNorm(100.0))
    yield MLP.case("clip/value", clip=spec.ClipValue(0.02))
    # Only the first weight trains, and its gradient is so small that the norm's 1e-6 counts.
    tiny = {"data": Data((11, 7), scale=1e-5), "start": Start(gradient_scale=1e-7)}
    yield MLP.case("clip/tiny-norm", clip=spec.ClipNorm(1e-6), frozen=("fc1.bias", "fc2.*"), **tiny)


def _accumulation() -> Iterator[Case]:
    ignoring = spec.CrossEntropy(ignore_index=-100)
    yield MLP.case("accumulate/uneven", data=_UNEVEN)
    yield MLP.case("accumulate/clipped", data=_UNEVEN, clip=spec.ClipNorm(0.1), schedule=spec.StepDecay((4,)))
    yield _TOKENS.case("accumulate/ignored-labels", data=Data((9, 4), micro_batches=(4, 5)), loss=ignoring)
    yield CONVNET.case("accumulate/batchnorm", data=Data((10, 3, 6, 7), micro_batches=(6, 4)))
    inf, nan = spec.Injection(1, "fc1.weight"), spec.Injection(3, "fc2.bias", "nan")
    yield MLP.case("skip/non-finite", skip_nonfinite=True, injections=(inf, nan), steps=4)
    yield MLP.case("skip/first-step", skip_nonfinite=True, injections=(inf,), start=FRESH)
    in_the_middle = spec.Injection(1, "fc1.weight", micro_batch=1)
    yield MLP.case("skip/accumulated", skip_nonfinite=True, injections=(in_the_middle,), data=_UNEVEN)


def _sparse() -> Iterator[Case]:
    yield SPARSE.case("sparse/sgd", optimizer=spec.SGD(lr=0.5))
    yield SPARSE.case("sparse/momentum", optimizer=spec.SGD(lr=0.5, momentum=0.9), start=FRESH)
    yield SPARSE.case("sparse/adagrad", optimizer=spec.Adagrad(lr=0.1))
    yield SPARSE.case(
        "sparse/accumulated", optimizer=spec.SparseAdam(lr=0.01), data=Data((9, 3), micro_batches=(5, 4))
    )


def _layouts_and_resumes() -> Iterator[Case]:
    for common in CONFIGURATIONS:
        optimizer, family = _MOMENTUM if isinstance(common, spec.SGD) else common, kind(common)
        net = net_for(optimizer)
        yield net.case(f"resume/{family}", optimizer=optimizer, resume=spec.Resume(), start=FRESH)
        layout: spec.Layout = "channels-last"
        if isinstance(optimizer, spec.Muon | spec.SparseAdam):  # their nets have no weight of four axes
            layout = "transposed"
        else:
            net = PLAIN_CONV
        yield net.case(f"layout/{layout}-{family}", optimizer=optimizer, layout=layout, steps=2)
        yield net.case(
            f"resume/into-{layout}-{family}", optimizer=optimizer, resume=spec.Resume(layout=layout), steps=2
        )
    for optimizer in (_MOMENTUM, spec.Adam(lr=0.01), _ADAMW, spec.Adagrad(lr=0.1)):
        for layout in ("transposed", "strided"):
            yield MLP.case(f"layout/{layout}-{kind(optimizer)}", optimizer=optimizer, layout=layout, steps=2)
    yield CONVNET.case("layout/channels-last-batchnorm", layout="channels-last")
    yield CONVNET.case("resume/buffers", optimizer=_ADAMW, resume=spec.Resume())
    yield MLP.case(
        "resume/schedule", optimizer=_ADAMW, schedule=spec.StepDecay((2, 5), gamma=0.3), resume=spec.Resume()
    )


def _phases() -> Iterator[Case]:
    usual = spec.Phases((spec.Warmup(2, 0.0), spec.Cosine(7, final_lr=0.002)), milestones=(2,))
    yield MLP.case("schedule/zero-then-cosine", optimizer=_ADAMW, schedule=usual, start=FRESH, steps=4)
    # The rate jumps at both milestones, and the checkpoint is taken one step before the second.
    three = spec.Phases((spec.Warmup(5, 0.0), spec.StepDecay((1,), 0.3), spec.Cosine(11)), milestones=(3, 5))
    yield MLP.case("schedule/phases-resumed", schedule=three, resume=spec.Resume(), steps=4)
    # The weights are small, so their rounding does not hide that of a small rate.
    long, small = spec.Warmup(2000, 0.0), Start(steps_done=0, weight_scale=1e-4)
    yield MLP.case("schedule/long-from-zero", schedule=long, start=small)


def _mixtures() -> Iterator[Case]:
    def with_table(name: str, optimizer: spec.Optimizer, *, sparse: bool, **fields: Any) -> Case:
        model = (spec.Embedding("table", 29, 7, sparse=sparse), *MLP.model)
        groups = (spec.Group("table.*", optimizer),)
        return MLP.case(name, model=model, data=Data((6, 3)), optimizer=_ADAMW, groups=groups, **fields)

    adagrad = spec.Adagrad(lr=0.1)
    shared = {"schedule": spec.Warmup(8, 0.25), "clip": spec.ClipNorm(0.1), "resume": spec.Resume()}
    yield with_table("mixed/adagrad-table", adagrad, sparse=False, **shared)
    yield with_table("mixed/sparse-table", spec.SparseAdam(lr=0.03), sparse=True, start=FRESH)
    overflows = spec.Injection(2, "table.weight"), spec.Injection(3, "fc2.bias", "nan")
    yield with_table("mixed/overflow", adagrad, sparse=False, scaler=spec.LossScaler(), injections=overflows)
    matrices = spec.Group("*.weight", spec.Muon(lr=0.05, ns_steps=1))
    yield MLP.case("mixed/muon-matrices", data=Data((24, 7)), optimizer=_ADAMW, groups=(matrices,))


def _averages() -> Iterator[Case]:
    usual = MLP.case("ema/frozen", optimizer=_ADAMW, ema=spec.EMA(0.9), frozen=("fc1.bias",))
    yield usual
    plain, overflow = replace(usual, frozen=()), (spec.Injection(2, "fc1.weight"),)
    yield replace(plain, name="ema/fresh-resumed", start=FRESH, resume=spec.Resume(2))
    yield replace(plain, name="ema/accumulated", data=_UNEVEN, ema=spec.EMA(0.999))
    yield replace(plain, name="ema/skipped", skip_nonfinite=True, injections=overflow)
    yield replace(plain, name="ema/overflow", scaler=spec.LossScaler(), injections=overflow)
