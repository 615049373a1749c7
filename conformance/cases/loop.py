"""The loop around the optimizer."""

from collections.abc import Iterator

from msgspec.structs import replace

from conformance.cases.nets import CONVNET, MLP, PLAIN_CONV, SPARSE, Net
from conformance.cases.optimizers import CONFIGURATIONS, FRESH, net_for
from conformance.spec import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Case,
    ClipNorm,
    ClipValue,
    Cosine,
    CrossEntropy,
    Data,
    Embedding,
    Group,
    Injection,
    Layout,
    Linear,
    Muon,
    Resume,
    SparseAdam,
    Start,
    StepDecay,
    Tanh,
    Unused,
    Warmup,
)
from conformance.spec.base import kind

_MOMENTUM = SGD(lr=0.1, momentum=0.9, weight_decay=0.1)
_ADAMW = AdamW(lr=0.01, weight_decay=0.1)
_UNEVEN = Data((15, 7), micro_batches=(6, 4, 5))
_TOKENS = Net((Embedding("table", 11, 7), Tanh(), Linear("head", 7, 11, tied_to="table")), Data((8, 4)))


def cases() -> Iterator[Case]:
    for optimizer in (_MOMENTUM, _ADAMW):
        for case in (*_parameters(optimizer), *_rates_and_clips(), *_accumulation()):
            yield replace(case, name=f"{case.name}-{kind(optimizer)}", optimizer=optimizer)
    yield from _sparse()
    yield from _layouts_and_resumes()


def _parameters(optimizer: SGD | AdamW) -> Iterator[Case]:
    groups = (
        Group("*.bias", replace(optimizer, weight_decay=0.0)),
        Group("fc2.*", replace(optimizer, lr=optimizer.lr * 3)),
    )
    yield MLP.case("params/groups", optimizer=optimizer, groups=groups)
    yield MLP.case("params/groups-scheduled", optimizer=optimizer, groups=groups, schedule=Warmup(8, 0.25))
    yield MLP.case("params/frozen", frozen=("fc1.weight", "fc2.bias"))
    yield MLP.case("params/frozen-clipped", frozen=("fc2.weight",), clip=ClipNorm(0.1))
    yield MLP.case("params/unused", model=(*MLP.model, Unused(Linear("idle", 3, 6))))
    yield _TOKENS.case("params/tied")


def _rates_and_clips() -> Iterator[Case]:
    yield MLP.case("schedule/warmup", schedule=Warmup(2, 0.25), start=FRESH, steps=4)
    yield MLP.case("schedule/step", schedule=StepDecay((2, 4), gamma=0.3))
    yield MLP.case("schedule/cosine", schedule=Cosine(9, final_lr=0.002))
    yield MLP.case("schedule/cosine-past-end", schedule=Cosine(3, final_lr=0.002))
    yield MLP.case("clip/norm", clip=ClipNorm(0.1))
    yield MLP.case("clip/norm-not-reached", clip=ClipNorm(100.0))
    yield MLP.case("clip/value", clip=ClipValue(0.02))
    # Only the first weight trains, and its gradient is so small that the norm's 1e-6 counts.
    tiny = {"data": Data((11, 7), scale=1e-5), "start": Start(gradient_scale=1e-7)}
    yield MLP.case("clip/tiny-norm", clip=ClipNorm(1e-6), frozen=("fc1.bias", "fc2.*"), **tiny)


def _accumulation() -> Iterator[Case]:
    ignoring = CrossEntropy(ignore_index=-100)
    yield MLP.case("accumulate/uneven", data=_UNEVEN)
    yield MLP.case("accumulate/clipped", data=_UNEVEN, clip=ClipNorm(0.1), schedule=StepDecay((4,)))
    yield _TOKENS.case("accumulate/ignored-labels", data=Data((9, 4), micro_batches=(4, 5)), loss=ignoring)
    yield CONVNET.case("accumulate/batchnorm", data=Data((10, 3, 6, 7), micro_batches=(6, 4)))
    inf, nan = Injection(1, "fc1.weight"), Injection(3, "fc2.bias", "nan")
    yield MLP.case("skip/non-finite", skip_nonfinite=True, injections=(inf, nan), steps=4)
    yield MLP.case("skip/first-step", skip_nonfinite=True, injections=(inf,), start=FRESH)
    in_the_middle = Injection(1, "fc1.weight", micro_batch=1)
    yield MLP.case("skip/accumulated", skip_nonfinite=True, injections=(in_the_middle,), data=_UNEVEN)


def _sparse() -> Iterator[Case]:
    yield SPARSE.case("sparse/sgd", optimizer=SGD(lr=0.5))
    yield SPARSE.case("sparse/momentum", optimizer=SGD(lr=0.5, momentum=0.9), start=FRESH)
    yield SPARSE.case("sparse/adagrad", optimizer=Adagrad(lr=0.1))
    yield SPARSE.case(
        "sparse/accumulated", optimizer=SparseAdam(lr=0.01), data=Data((9, 3), micro_batches=(5, 4))
    )


def _layouts_and_resumes() -> Iterator[Case]:
    for common in CONFIGURATIONS:
        optimizer, family = _MOMENTUM if isinstance(common, SGD) else common, kind(common)
        net = net_for(optimizer)
        yield net.case(f"resume/{family}", optimizer=optimizer, resume=Resume(), start=FRESH)
        layout: Layout = "channels-last"
        if isinstance(optimizer, Muon | SparseAdam):  # their nets have no weight of four axes
            layout = "transposed"
        else:
            net = PLAIN_CONV
        yield net.case(f"layout/{layout}-{family}", optimizer=optimizer, layout=layout, steps=2)
        yield net.case(
            f"resume/into-{layout}-{family}", optimizer=optimizer, resume=Resume(layout=layout), steps=2
        )
    for optimizer in (_MOMENTUM, Adam(lr=0.01), _ADAMW, Adagrad(lr=0.1)):
        for layout in ("transposed", "strided"):
            yield MLP.case(f"layout/{layout}-{kind(optimizer)}", optimizer=optimizer, layout=layout, steps=2)
    yield CONVNET.case("layout/channels-last-batchnorm", layout="channels-last")
    yield CONVNET.case("resume/buffers", optimizer=_ADAMW, resume=Resume())
    yield MLP.case(
        "resume/schedule", optimizer=_ADAMW, schedule=StepDecay((2, 5), gamma=0.3), resume=Resume()
    )
