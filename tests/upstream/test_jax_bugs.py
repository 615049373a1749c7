"""Each bug that the JAX adapter declares, in plain JAX, Flax or Optax. Every test asserts the right value."""

import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
dynamic_scale = pytest.importorskip("flax.training.dynamic_scale")
jnp = jax.numpy


def bug(name, fixed_in_jax=None):
    affected = fixed_in_jax is None or Version(version("jax")) < Version(fixed_in_jax)
    return pytest.mark.xfail(affected, reason=name, raises=AssertionError, strict=True)


def trained(optimizer, gradients):
    """A weight that started at 1."""
    weight = jnp.ones(())
    state, update = optimizer.init(weight), jax.jit(optimizer.update)
    for gradient in gradients:
        step, state = update(jnp.full_like(weight, gradient), state, weight)
        weight = optax.apply_updates(weight, step)
    return float(weight)


@bug("multisteps-keeps-non-finite")
def test_accumulation_recovers_from_a_skipped_step():
    optimizer = optax.MultiSteps(optax.apply_if_finite(optax.sgd(0.1), max_consecutive_errors=100), 2)
    assert trained(optimizer, [jnp.inf] + [1.0] * 11) == pytest.approx(0.5)


@bug("rprop-one-step-late")
@pytest.mark.parametrize(("steps", "right"), [(1, 1 - 0.1), (2, 1 - 0.1 - 0.12)])
def test_rprop_steps_by_the_current_gradient(steps, right):
    assert trained(optax.rprop(0.1), [1.0] * steps) == pytest.approx(right)


@bug("dynamic-scale-float32")
def test_dynamic_scale_keeps_float64_gradients():
    with jax.enable_x64():
        result = dynamic_scale.DynamicScale().value_and_grad(lambda weight: 0.1 * weight)(jnp.ones(()))
        assert float(result.grad) == 0.1


@bug("multisteps-float32")
def test_accumulation_keeps_float64_gradients():
    with jax.enable_x64():
        assert trained(optax.MultiSteps(optax.sgd(1.0), 2), [0.1, 0.1]) == pytest.approx(0.9, abs=1e-12)


@bug("schedule-float32")
def test_a_schedule_gives_a_float64_rate():
    with jax.enable_x64():
        optimizer = optax.sgd(optax.linear_schedule(0.1, 0.4, 3))
        assert trained(optimizer, [1.0, 1.0]) == pytest.approx(1 - 0.1 - 0.2, abs=1e-12)


@bug("adafactor-decay-float32")
def test_adafactor_decays_its_second_moment_in_float64():
    with jax.enable_x64():
        optimizer = optax.adafactor(0.1, multiply_by_parameter_scale=False)
        second_moment = (1 - 2**-0.8) * 2.0**2 + 2**-0.8 * 1.0**2
        assert trained(optimizer, [2.0, 1.0]) == pytest.approx(0.9 - 0.1 / second_moment**0.5, abs=1e-12)


UNEVEN_LOOKUP = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))

def loss(table, ids):
    ids = jax.lax.with_sharding_constraint(ids, jax.NamedSharding(mesh, jax.P("x")))
    return jnp.take(table, ids, axis=0).sum()

print(jax.jit(jax.grad(loss))(jnp.zeros((2, 1)), jnp.array([1, 1, 1])).tolist())
"""


@bug("uneven-scatter-adds-padding", fixed_in_jax="0.12.1")
def test_a_row_that_is_not_looked_up_has_no_gradient():
    # The number of devices is fixed when JAX starts, so this needs a process of its own.
    printed = subprocess.run([sys.executable, "-c", UNEVEN_LOOKUP], capture_output=True, check=True)
    assert json.loads(printed.stdout) == [[0.0], [3.0]]


@bug("float16-needs-f16c")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an instruction set of x86")
def test_float16_runs_without_instructions_of_its_own():
    code = "import jax.numpy as jnp; print(jnp.ones(3).astype('float16').sum())"
    older_cpu = os.environ | {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=older_cpu)
    if "Symbols not found" not in printed.stderr:
        printed.check_returncode()
    assert printed.stdout == "3.0\n"


@bug("ctc-under-shard-map")
def test_ctc_loss_can_be_traced_under_shard_map():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], "x"), jax.sharding.PartitionSpec("x")
    loss = jax.shard_map(optax.ctc_loss, mesh=mesh, in_specs=rows, out_specs=rows)
    batch = jnp.zeros((1, 3, 2)), jnp.zeros((1, 3)), jnp.ones((1, 1), int), jnp.zeros((1, 1))
    try:
        found = jax.eval_shape(loss, *batch).shape
    except TypeError as error:
        if "carry" not in str(error):
            raise
        found = str(error)
    assert found == (1,)
