"""Each bug that the JAX adapter declares, in plain JAX, Flax or Optax. Every test asserts the right value."""

import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version

import pytest

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
dynamic_scale = pytest.importorskip("flax.training.dynamic_scale")
jnp = jax.numpy


def bug(name, package, affected):
    return pytest.mark.xfail(
        version(package).startswith(affected), reason=name, raises=AssertionError, strict=True
    )


def trained(optimizer, gradients):
    """A weight that started at 1."""
    weight = jnp.ones(())
    state, update = optimizer.init(weight), jax.jit(optimizer.update)
    for gradient in gradients:
        step, state = update(jnp.full_like(weight, gradient), state, weight)
        weight = optax.apply_updates(weight, step)
    return float(weight)


@bug("multisteps-keeps-non-finite", "optax", "0.2.9")
def test_accumulation_recovers_from_a_skipped_step():
    optimizer = optax.MultiSteps(optax.apply_if_finite(optax.sgd(0.1), max_consecutive_errors=100), 2)
    assert trained(optimizer, [jnp.inf] + [1.0] * 11) == pytest.approx(0.5)


@bug("rprop-one-step-late", "optax", "0.2.9")
@pytest.mark.parametrize(("steps", "right"), [(1, 1 - 0.1), (2, 1 - 0.1 - 0.12)])
def test_rprop_steps_by_the_current_gradient(steps, right):
    assert trained(optax.rprop(0.1), [1.0] * steps) == pytest.approx(right)


@bug("dynamic-scale-float32", "flax", "0.12.")
def test_dynamic_scale_keeps_float64_gradients():
    with jax.enable_x64():
        result = dynamic_scale.DynamicScale().value_and_grad(lambda weight: 0.1 * weight)(jnp.ones(()))
        assert float(result.grad) == 0.1


UNEVEN_LOOKUP = """
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("x", "y"))

def loss(table, ids):
    ids = jax.lax.with_sharding_constraint(ids, jax.NamedSharding(mesh, jax.P("x")))
    return jnp.take(table, ids, axis=0).sum()

print(jax.jit(jax.grad(loss))(jnp.zeros((2, 1)), jnp.array([1, 1, 1])).tolist())
"""


@bug("uneven-scatter-adds-padding", "jax", "0.10.")
def test_a_row_that_is_not_looked_up_has_no_gradient():
    # The number of devices is fixed when JAX starts, so this needs a process of its own.
    printed = subprocess.run([sys.executable, "-c", UNEVEN_LOOKUP], capture_output=True, check=True)
    assert json.loads(printed.stdout) == [[0.0], [3.0]]


@bug("float16-needs-f16c", "jax", "0.10.")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an instruction set of x86")
def test_float16_runs_without_instructions_of_its_own():
    code = "import jax.numpy as jnp; print(jnp.ones(3).astype('float16').sum())"
    older_cpu = os.environ | {"XLA_FLAGS": "--xla_cpu_max_isa=SSE4_2", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=older_cpu)
    if "Symbols not found" not in printed.stderr:
        printed.check_returncode()
    assert printed.stdout == "3.0\n"
