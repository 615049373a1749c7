"""Valid cases outside the catalogue: each is translated, unsupported, or a known bug whose remedy holds."""

import pytest
from msgspec.structs import replace

from conformance import spec as s
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs

pytestmark = pytest.mark.megengine

ROWS, SERIES, IMAGES, VOLUMES = (4, 4), (3, 4, 7), (3, 4, 7, 6), (3, 4, 3, 4, 3)
LAST, FP16 = {"layout": "channels-last"}, {"precision": "fp16-autocast"}
CONV, LINEAR, ATTENTION = s.Conv("conv", 4, 4, (1, 1)), s.Linear("fc", 7, 7), s.Attention("attn", 7, 1)
CAUSAL = s.Attention("attn", 7, 1, causal=True)
MOMENTUM = s.SGD(lr=0.1, momentum=0.9)


def case(shape, *model, **more):
    settings = {"loss": s.MSE(), "optimizer": s.SGD(lr=0.1), "steps": 2} | more
    return s.Case(name="own", model=model, data=s.Data(shape), seed=1, **settings)


@pytest.fixture(scope="module")
def run():
    pytest.importorskip("megengine")
    with Engine("megengine") as engine:
        yield lambda case, mode="eager": next(engine.results(jobs([(case, mode)])))


TRANSLATED = {
    "batchnorm on three axes": case(SERIES, s.BatchNorm("bn", 4)),
    "batchnorm on five axes": case(VOLUMES, s.BatchNorm("bn", 4), **LAST),
    "volumes, channels-last": case(VOLUMES, s.Conv("conv", 4, 3, (2, 1, 2)), s.BatchNorm("bn", 3), **LAST),
    "groupnorm on two axes": case((4, 8), s.GroupNorm("norm", 8, groups=2)),
    "groupnorm on three axes": case(SERIES, s.GroupNorm("norm", 4, groups=2), **LAST),
    "groupnorm on five axes": case(VOLUMES, s.GroupNorm("norm", 4, groups=2)),
    "grouped 3-D convolution": case(VOLUMES, s.Conv("conv", 4, 6, (2, 3, 2), padding="same", groups=2)),
    "even same padding, channels-last": case(IMAGES, s.Conv("conv", 4, 2, (3, 5), padding="same"), **LAST),
    "cross-entropy on four axes": case(IMAGES, CONV, loss=s.CrossEntropy(0.1, ignore_index=-100)),
    "the default average in fp16": case(IMAGES, CONV, s.AvgPool((2, 2), 2), **FP16),
    "frozen attention": case(SERIES, LINEAR, ATTENTION, frozen=("attn.*",)),
    "overflow in a part of attention": case(
        SERIES,
        ATTENTION,
        optimizer=s.Adam(lr=0.01),
        scaler=s.LossScaler(),
        injections=(s.Injection(1, "attn.key.weight"),),
        resume=s.Resume(),
    ),
    "scaler, channels-last": case(
        IMAGES,
        s.Conv("conv", 4, 6, (2, 3), groups=2),
        optimizer=MOMENTUM,
        scaler=s.LossScaler(),
        injections=(s.Injection(2, "conv.weight", after_unscaling=True),),
        **LAST,
    ),
}


@pytest.mark.parametrize("name", TRANSLATED)
def test_translated(run, name):
    result = run(TRANSLATED[name])
    assert (result.status, result.stale) == ("pass", ()), (result.message, result.failures[:1])


LACKING = {
    "no ConvTranspose1d": case(SERIES, s.ConvTranspose("up", 4, 2, (2,))),
    "all of it trains alike": case(SERIES, ATTENTION, frozen=("*.bias",)),
    "part of a larger parameter": case(SERIES, ATTENTION, s.Linear("fc", 7, 7, tied_to="attn.out")),
    "leaves LayerNorm in float32": case(SERIES, LINEAR, s.Residual((s.LayerNorm("norm", 7),)), **FP16),
    "shared between two": case(SERIES, CAUSAL, s.Slice(0, 3, axis=1), s.Shared((CAUSAL,))),
    "leaves 3-D convolution in float32": case(VOLUMES, s.Conv("conv", 4, 2, (1, 1, 1)), **FP16),
}


@pytest.mark.parametrize("reason", LACKING)
def test_lacking(run, reason):
    result = run(LACKING[reason])
    assert result.status == "unsupported"
    assert reason in result.message


REMEDIABLE = {
    "nhwc-lost": case(IMAGES, s.Conv("conv", 4, 2, (2, 2), padding="same"), **LAST),
    "nhwc-step-count": case(IMAGES, CONV, optimizer=s.Adam(lr=0.01), **LAST),
    "nhwc-load": case(IMAGES, CONV, optimizer=MOMENTUM, resume=s.Resume(layout="channels-last")),
    "nhwc-batchnorm": case(ROWS, s.BatchNorm("bn", 4), **LAST),
    "scaler-unused": case(SERIES, LINEAR, s.Unused(s.Linear("idle", 2, 2)), scaler=s.LossScaler()),
    "autocast-uncast-input": case(SERIES, LINEAR, ATTENTION, s.Linear("head", 7, 2), **FP16),
}
BROKEN = REMEDIABLE | {
    "grouped-conv1d": case(SERIES, s.Conv("conv", 4, 4, (3,), groups=2)),
    "adaptive-pool-enlarging": case(IMAGES, CONV, s.AdaptiveAvgPool((9, 9))),
    "plain-sgd-load": case(SERIES, LINEAR, resume=s.Resume()),
    "autocast-frozen-batchnorm": case(IMAGES, CONV, s.BatchNorm("bn", 4, frozen=True), **FP16),
    "autocast-fp16-bias-gradient": case(IMAGES, s.BatchNorm("bn", 4, frozen=True), **FP16),
    "lstm-backward": case(SERIES, LINEAR, s.LSTM("cell", 7, 3)),
    "sliced-input": case(IMAGES, CONV, s.Slice(0, 4), s.MaxPool((2, 2), 2)),
    "sliced-single-example": case((1, 4, 7), s.Slice(0, 1, axis=1), s.LayerNorm("norm", 7)),
    "logsumexp-squeeze": case((3, 4, 1, 7), LINEAR, loss=s.CrossEntropy()),
    "autocast-transposed-bias": case(IMAGES, s.ConvTranspose("up", 4, 2, (2, 2)), **FP16),
}
ALWAYS_RUN = "autocast-transposed-bias", "nhwc-lost", "grouped-conv1d"
FP16_POOL = case(IMAGES, CONV, s.MaxPool((2, 2), 2), **FP16)


@pytest.mark.parametrize("bug", [*REMEDIABLE, "fp16-pool"])
def test_the_remedy_holds(run, bug):
    result = run(REMEDIABLE.get(bug, FP16_POOL), "remedied")
    assert result.status == "pass", (result.message, result.failures[:1])


# Each costs a new worker.
@pytest.mark.parametrize(
    "bug",
    [pytest.param(bug, marks=() if bug in ALWAYS_RUN else pytest.mark.full) for bug in BROKEN],
)
def test_known(run, bug):
    result = run(BROKEN[bug])
    assert result.status == "known", (result.message, result.failures[:1])
    assert [name.partition(":")[0] for name in result.known_bugs] == [bug]


@pytest.mark.full
def test_a_transposed_image_is_no_longer_channels_last(run):
    swapped = case(IMAGES, s.Transpose(2, 3), CONV, **LAST)
    eager, remedied = run(swapped), run(swapped, "remedied")
    assert (eager.status, remedied.status) == ("known", "pass")
    assert eager.known_bugs[0].startswith("nhwc-lost")


def test_maxima_that_only_rounding_makes_equal_both_take_the_gradient(run):
    # The large mean leaves fp16 few values to tell the cells of a window apart.
    close = case((4, 3, 33, 1), s.Linear("fc", 1, 1), s.MaxPool((3, 1), 1), **FP16)
    result = run(replace(close, data=s.Data(close.data.shape, mean=3.0, scale=0.1)), "remedied")
    assert result.status in ("pass", "convention"), result.summary()
    assert not result.stale  # it was judged under the convention, and not without it


def test_under_a_trace_dropout_repeats_its_masks(run):
    dropping = case((40, 4, 7), LINEAR, s.Dropout("drop", 0.5))
    eager, traced = run(dropping), run(dropping, "trace")
    assert (eager.status, traced.status) == ("pass", "known"), traced.summary()
    assert traced.known_bugs[0].startswith("traced-dropout-repeats")


@pytest.mark.full
def test_garbage_in_the_output_fails_and_names_its_bug(run):
    result = run(FP16_POOL)
    assert result.status == "fail" or "the worker died" in result.message
    assert result.known_bugs[0].startswith("fp16-pool")
