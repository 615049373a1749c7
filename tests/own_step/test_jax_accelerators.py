"""JAX's products on a GPU or a TPU, emulated by another lowering for the CPU."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from jax_steps import classified, examples, jax, jnp, optax, training, weights
from verdicts import assert_right, assert_wrong

from conformance import compare, record

pytest.importorskip("jax")

from jax._src.interpreters import mlir

from conformance.frameworks.jax import formats, operations

lax = jax.lax
HIGHEST = (lax.Precision.HIGHEST,) * 2


@contextmanager
def multiplying(product, platform):
    """`product` gets the plain one and the operands, of each `dot_general` that does not ask for HIGHEST."""
    table = mlir._platform_specific_lowerings["cpu"]
    plain = table[lax.dot_general_p]

    def lowering(context, *operands, **params):
        if params["precision"] == HIGHEST or context.avals_in[0].dtype == np.float64:
            return plain.rule(context, *operands, **params)
        exact = partial(lax.dot_general_p.bind, **params | {"precision": HIGHEST})
        return mlir.lower_fun(partial(product, exact), multiple_results=False)(context, *operands)

    with patch.dict(table), patch.object(formats, "platform", lambda: platform):
        mlir.register_lowering(lax.dot_general_p, lowering, "cpu")
        try:
            jax.clear_caches()
            yield
        finally:
            jax.clear_caches()
            operations._kernel.cache_clear()


def in_tf32(exact, *operands):
    return exact(*(lax.reduce_precision(each, 8, 10) for each in operands))


def truncated(exact, *operands):
    return exact(*((each.view(jnp.int32) & -(1 << 13)).view(jnp.float32) for each in operands))


def reach(result):
    return next(float(line.split()[4]) for line in result.untested if line.startswith("errors of precision"))


@pytest.mark.parametrize(
    ("platform", "setting", "own", "bits"),
    [
        ("cpu", None, None, 24),
        ("gpu", None, None, 11),
        ("gpu", "bfloat16", None, 11),
        ("gpu", "tensorfloat32", None, 11),
        ("gpu", "highest", None, 24),
        ("gpu", "highest", "default", 11),
        ("gpu", None, "highest", 24),
        ("gpu", None, ("highest", "default"), 11),
        ("gpu", "F32_F32_F32", None, 24),
        ("gpu", "BF16_BF16_F32_X3", None, 16),
        ("tpu", None, None, 8),
        ("tpu", "high", None, 16),
        ("cpu", None, lax.DotAlgorithmPreset.F16_F16_F16, 11),
        ("gpu", None, lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, np.float32), 8),
    ],
)
def test_the_roundoff_of_a_product(platform, setting, own, bits, monkeypatch):
    monkeypatch.setattr(formats, "platform", lambda: platform)
    with jax.default_matmul_precision(setting):
        (traced,) = jax.make_jaxpr(lambda x: jnp.dot(x, x, precision=own))(np.eye(2, dtype="f")).eqns
    node = SimpleNamespace(op=traced.primitive.name, params=traced.params, unit=2.0**-24)
    assert formats.arithmetic_unit(node) == 2.0**-bits


@pytest.mark.parametrize(("capability", "due"), [("9.0", "gpu"), ("7.0", "cpu"), ("gfx942", "gpu")])
def test_an_old_gpu_has_no_tf32(capability, due, monkeypatch):
    assert formats.platform() == "cpu"
    device = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [device])
    assert formats.platform() == due


@pytest.mark.full
def test_tf32_passes_on_a_gpu_alone():
    with multiplying(truncated, "gpu"):
        assert reach(assert_right(training())) > 1e-3
        with jax.default_matmul_precision("highest"):
            assert reach(assert_right(training())) < 1e-4
    with multiplying(truncated, "cpu"):
        assert_wrong(training(), r"dot_general\(float32.* is wrong")


@pytest.mark.full
def test_a_long_sum_that_is_split_and_added_in_16_bits():
    def split(exact, left, right):
        if left.shape != (2048,):
            return exact(left, right)
        parts = zip(jnp.split(left, 32), jnp.split(right, 32), strict=True)
        total = 0
        for pair in parts:  # XLA would keep more digits
            total = lax.reduce_precision(total + exact(*pair).astype("f"), 8, 7)
        return total.astype(left.dtype)

    random = np.random.RandomState(0)
    table = np.sort(random.standard_normal((2048, 8)), 0)
    table, ones = jnp.bfloat16(table - table.mean(0)), jnp.bfloat16(1 + random.standard_normal(2048) / 8)

    def loss(params, batch):
        return classified(params, batch) + (ones @ table).astype("f") @ params["hidden"]["b"] / 100

    with multiplying(split, "cpu"):
        assert_right(training(loss))
        with patch("conformance.frameworks.algorithms.SPLIT_FROM", 1 << 30):
            assert_wrong(training(loss), r"dot_general\(bfloat16\[2048\].* is wrong")


def recorded(folder, *, float64, rate=0.01):
    optimizer, params = optax.adam(rate), weights()

    def step(params, state, batch):
        loss, grads = jax.value_and_grad(classified)(params, batch)
        updates, state = optimizer.update(grads, state)
        return loss, grads, optax.apply_updates(params, updates), state

    state, step = optimizer.init(params), jax.jit(step)
    with record(folder, params=params, settings={"optimizer": "adam", "lr": 0.01}) as run:
        if float64:
            run.float64(step, params, state, examples(0))
        for batch in map(examples, range(3)):
            loss, grads, params, state = step(params, state, batch)
            run.step(loss=loss, grads=grads, params=params, batch=batch)
    return folder


@pytest.mark.full
def test_the_spread_of_a_recording_knows_tf32(tmp_path):
    with multiplying(in_tf32, "gpu"):
        recorded(tmp_path / "ref", float64=True)
    with multiplying(truncated, "gpu"):
        compare(tmp_path / "ref", recorded(tmp_path / "port", float64=False)).assert_ok()
        assert (
            compare(tmp_path / "ref", recorded(tmp_path / "port", float64=False, rate=0.011)).status == "fail"
        )
