"""Recording MegEngine, against the same net in NumPy."""

import by_hand
import numpy as np
import pytest

from conformance import compare, record, snapshot, verify_synced

pytestmark = pytest.mark.megengine


@pytest.fixture
def mge():
    module = pytest.importorskip("megengine")
    for part in ("autodiff", "module", "optimizer"):
        pytest.importorskip(f"megengine.{part}")
    return module


def build(mge, *, norm=False, dropout=0.0, **settings):
    modules = mge.module
    first, second = modules.Linear(17, 19, bias=False), modules.Linear(19, 3, bias=False)
    for layer, held in zip((first, second), by_hand.start().values(), strict=True):
        layer.weight[...] = held["w"].T.copy()
    between = [modules.BatchNorm1d(19)] * norm + [modules.Elemwise("tanh"), modules.Dropout(dropout)]
    model = modules.Sequential(first, *between, second)
    return model, mge.optimizer.Adam(model.parameters(), lr=0.01, **settings)


def steps(mge, model, optimizer, *, clip=None, parts=1):
    manager, random = mge.autodiff.GradManager().attach(model.parameters()), np.random.RandomState(1)
    for _ in range(2):
        batch, total = [random.standard_normal((8, n)).astype(np.float32) for n in (17, 3)], 0
        for x, y in zip(*(np.split(each, parts) for each in batch), strict=True):
            with manager:
                loss = ((model(mge.tensor(x)) - mge.tensor(y)) ** 2).mean() / parts
                manager.backward(loss)
            total = total + loss
        if clip:
            mge.optimizer.clip_grad_norm(model.parameters(), clip)
        optimizer.step().clear_grad()
        yield total, batch


def train(mge, folder, model, optimizer, loop=None, **options):
    with record(folder, model, optimizer, **options) as run:
        for loss, batch in steps(mge, model, optimizer, **loop or {}):
            run.step(loss=loss, batch=batch)
    return folder


def test_it_agrees_with_numpy_both_ways_under_accumulation(mge, ref, port):
    by_hand.train(ref, settings=by_hand.ADAM)
    train(mge, port, *build(mge), {"parts": 2})
    compare(ref, port).assert_ok()
    compare(port, ref).assert_ok()


def test_settings_are_read_and_gradients_taken_before_the_clip(mge, ref, port):
    train(mge, ref, *build(mge, norm=True), {"clip": 0.1}, settings={"clip_norm": 0.1})
    train(mge, port, *build(mge, norm=True, betas=(0.8, 0.999)), {"clip": 0.1})
    verdict = compare(ref, port)
    assert verdict.diagnosis == ("Adam.beta1 is 0.8 instead of 0.9",)
    assert sum(row.stage == "buffers" for row in verdict.rows) == 2


def test_dropout_is_named_and_located(mge, ref, port):
    train(mge, ref, *build(mge), activations=True)
    verdict = compare(ref, train(mge, port, *build(mge, dropout=0.5), activations=True))
    assert verdict.diagnosis == ("dropout is live in the candidate only: 2",)
    assert verdict.layer.startswith("2 (Dropout)")


def test_training_is_bit_identical_and_nothing_stays_wrapped(mge, ref):
    backward = mge.autodiff.GradManager.backward
    plain, watched = build(mge, norm=True), build(mge, norm=True)
    list(steps(mge, *plain, clip=0.1))
    train(mge, ref, *watched, {"clip": 0.1}, activations=True)
    verify_synced(snapshot(plain[0]), watched[0]).assert_ok()
    assert mge.autodiff.GradManager.backward is backward
    assert "step" not in vars(watched[1])
