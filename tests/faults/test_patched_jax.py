"""Bugs planted in the real Flax and Optax, under the unchanged adapter."""

import pytest
from harness import check_here
from patching import Patch, around, assert_caught, instead

jax = pytest.importorskip("jax")
nn, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")


def built_with(name, **changes):
    return around(
        getattr(nn, name), "__init__", lambda init, *args, **kwargs: init(*args, **kwargs | changes)
    )


def high_rate(adamw, rate, *args, **kwargs):
    return adamw(rate * 1.001, *args, **kwargs)


def doubled_backward(loss, *args):
    y = loss(*args)
    return y + (y - jax.lax.stop_gradient(y))


def one_nan(apply_updates, params, updates):
    new = apply_updates(params, updates)
    return new | {"fc2.bias": new["fc2.bias"].at[1].set(float("nan"))}


PATCHES = {
    "step does nothing": Patch(
        instead(optax, "apply_updates", lambda params, _: params),
        "adamw/mlp",
        "update",
        "weights-not-written",
    ),
    "rate 0.1% high": Patch(around(optax, "adamw", high_rate), "adamw/mlp", "update", "AdamW.lr is 0.01001 "),
    "gradients doubled under Adam": Patch(
        around(optax, "softmax_cross_entropy_with_integer_labels", doubled_backward),
        "adam/mlp",
        "gradient",
        "backward-twice",
    ),
    "LayerNorm eps": Patch(
        built_with("LayerNorm", epsilon=1e-6), "layernorm/rows", "forward", "layernorm-eps-1e-6"
    ),
    "BatchNorm momentum flipped": Patch(
        built_with("BatchNorm", momentum=0.1), "batchnorm/rows", "buffers", "batchnorm-momentum-flipped"
    ),
    "one NaN": Patch(around(optax, "apply_updates", one_nan), "adamw/mlp", "update", None),
}


@pytest.fixture
def fresh_traces():
    """JAX would go on running what it traced before a patch, or during one."""
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("name", PATCHES)
def test_a_planted_bug_fails_at_its_stage_with_its_cause(name, monkeypatch, fresh_traces):
    patch = PATCHES[name]
    patch.apply(monkeypatch)
    assert_caught(check_here("jax", patch.case), patch)
