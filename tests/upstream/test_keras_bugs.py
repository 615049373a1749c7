"""Each bug that the Keras adapter declares, in plain Keras. Every test asserts the right value.

Keras keeps one backend for the life of a process, so each backend's reproductions run in a child.
"""

import json
import math
import os
import platform
import subprocess
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from tempfile import TemporaryDirectory

import pytest
from packaging.version import Version

pytestmark = pytest.mark.full  # loading Keras takes seconds


def adam_step(dtype, kind="Adam"):
    import keras

    weight = keras.Variable(1.0, dtype=dtype)
    getattr(keras.optimizers, kind)(0.125, epsilon=0).apply([keras.ops.ones((), dtype)], [weight])
    return float(keras.ops.convert_to_numpy(weight))


def fp16_attention():
    import jax
    import keras

    x = keras.ops.ones((1, 2, 1, 2), "float16")
    try:
        return float(jax.jit(keras.ops.dot_product_attention)(x, x, x).mean())
    except ValueError as error:
        return str(error)


def step_beside_an_unused_group():
    import keras

    used, unused = keras.Variable(1.0), keras.Variable(1.0)
    first, second = keras.optimizers.SGD(0.125), keras.optimizers.SGD(0.5)
    optimizer = keras.optimizers.MultiOptimizer(lambda weight: first if weight is used else second)
    try:
        optimizer.apply([keras.ops.ones(()), None], [used, unused])
    except ValueError as error:
        return str(error)
    return float(keras.ops.convert_to_numpy(used))


def dtype_of_a_tied_head():
    import keras

    keras.config.set_dtype_policy("mixed_bfloat16")
    ids, table = keras.Input((1,), dtype="int32"), keras.layers.ReversibleEmbedding(2, 2)
    model = keras.Model(ids, table(table(ids), reverse=True))
    keras.config.set_dtype_policy("float32")
    return keras.ops.dtype(model(keras.ops.zeros((1, 1), "int32")))


def resumed_dropout_goes_on():
    import keras

    def seeded():
        keras.utils.set_random_seed(0)
        return keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5)])

    def mask(model):
        return keras.ops.convert_to_numpy(model(keras.ops.ones((1, 64)), training=True)).tolist()

    with TemporaryDirectory() as folder:
        mask(first := seeded())
        first.save_weights(f"{folder}/step.weights.h5")
        (second := seeded()).load_weights(f"{folder}/step.weights.h5")
    return mask(second) == mask(first)


def reproduce():
    import keras

    found = {f"bf16 {kind}": adam_step("bfloat16", kind) for kind in ("Adam", "Lamb")}
    pooled = keras.ops.average_pool(keras.ops.array([[[1.0], [2.0]]]), 3, 2, "same")
    found["average"] = float(keras.ops.sum(pooled))
    found["tied head"] = dtype_of_a_tied_head()
    found["resumed dropout"] = resumed_dropout_goes_on()
    found["unused group"] = step_beside_an_unused_group()
    if keras.backend.backend() == "jax":
        found["fp16 attention"] = fp16_attention()
    if hasattr(keras.config, "set_x64_mode"):
        keras.config.set_x64_mode("explicit_x64")
        keras.config.set_floatx("float64")
        found["float64 Adam"] = adam_step("float64")
        found["float64 rate"] = float(keras.optimizers.schedules.PolynomialDecay(0.1, 1, 0.1)(0))
        q, kv = (
            keras.ops.ones((1, 1, 1, 1)),
            keras.ops.reshape(keras.ops.arange(2, dtype="float64"), (1, 2, 1, 1)),
        )
        found["float64 attention"] = float(keras.ops.sum(keras.ops.dot_product_attention(q, kv, kv)))
        found["float64 GELU"] = float(keras.activations.gelu(keras.ops.ones((), "float64")))
    return found


@cache
def on(backend):
    if not (installed("keras") and installed(backend)):
        pytest.skip(f"needs keras and {backend}")
    environment = os.environ | {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}
    child = subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(child.stdout)


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def bug(name, **fixed):
    present = all(Version(installed(package) or "0") < Version(first) for package, first in fixed.items())
    return pytest.mark.xfail(present, reason=name, raises=AssertionError, strict=True)


needs_float64 = pytest.mark.skipif(installed("keras").startswith("3.15."), reason="Keras 3.15 has no float64")


@bug("bf16-adam-frozen")
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_adam_moves_a_bf16_weight(backend):
    assert on(backend)["bf16 Adam"] == pytest.approx(0.875, abs=0.01)


@bug("bf16-lamb-frozen")
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_lamb_moves_a_bf16_weight(backend):
    assert on(backend)["bf16 Lamb"] == pytest.approx(0.875, abs=0.01)


@bug("group-without-gradients")
def test_an_unused_group_does_not_stop_the_step():
    assert on("torch")["unused group"] == 0.875


@bug("dropout-seed-not-saved")
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_dropout_goes_on_from_a_checkpoint(backend):
    assert on(backend)["resumed dropout"]


@bug("tied-head-float32")
def test_a_tied_head_follows_mixed_precision():
    assert on("torch")["tied head"] == "bfloat16"


@bug("average-pool-repeats-edge", keras="3.16.0")
def test_average_pooling_leaves_its_padding_out():
    assert on("torch")["average"] == pytest.approx(1.5)


@bug("float64-schedule")
@needs_float64
def test_a_schedule_keeps_float64():
    assert on("jax")["float64 rate"] == 0.1


@bug("float64-attention")
@needs_float64
def test_attention_keeps_float64():
    assert on("jax")["float64 attention"] == pytest.approx(1 / (1 + math.exp(-1)), abs=1e-14)


@bug("float64-scalars", jax="0.11.0")
@needs_float64
def test_adams_first_step_is_its_rate():
    assert on("jax")["float64 Adam"] == pytest.approx(0.875, abs=1e-13)


@bug("float64-constants")
@needs_float64
def test_gelu_keeps_float64():
    assert on("jax")["float64 GELU"] == pytest.approx((1 + math.erf(math.sqrt(0.5))) / 2, abs=1e-14)


@bug("fp16-attention", jax="0.12.1")
def test_fp16_attention_compiles():
    assert on("jax")["fp16 attention"] == 1


@bug("float16-needs-f16c")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an instruction set of x86")
def test_float16_runs_without_instructions_of_its_own():
    on("jax")  # skips where it is missing
    code = "import keras; print(float(keras.ops.sum(keras.ops.ones(3, 'float16'))))"
    older_cpu = {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2", "KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    child = subprocess.run([sys.executable, "-c", code], env=os.environ | older_cpu, capture_output=True)
    if b"Symbols not found" not in child.stderr:
        child.check_returncode()
    assert child.stdout == b"3.0\n"


@needs_float64
def test_on_pytorch_the_float64_reproductions_give_the_right_values():
    found = on("torch")
    assert found["float64 rate"] == 0.1
    assert found["float64 attention"] == pytest.approx(1 / (1 + math.exp(-1)), abs=1e-14)
    assert found["float64 Adam"] == pytest.approx(0.875, abs=1e-13)
    assert found["float64 GELU"] == pytest.approx((1 + math.erf(math.sqrt(0.5))) / 2, abs=1e-14)


if __name__ == "__main__":
    print(json.dumps(reproduce()))
