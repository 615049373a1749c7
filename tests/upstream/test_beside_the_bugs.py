"""What the bugs' scripts do not show: that remedies and neighbouring settings work, and an undeclared bug."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

ADAPTERS = Path(__file__).parents[2] / "adapters"


def script(name, *changes):
    backend, bug = name.split("/")
    source = (ADAPTERS / backend / "bugs" / f"{bug}.py").read_text("utf-8")
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def output_of(source, *packages, **variables):
    """It must succeed."""
    if not all(map(find_spec, packages)):
        pytest.skip(f"needs {' and '.join(packages)}")
    command = [sys.executable, "-c", source]
    ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert ran.returncode == 0, ran.stdout + ran.stderr[-2000:]
    return ran.stdout


@pytest.mark.megengine
@pytest.mark.parametrize("bug", ["traced-scaler", "symbolic-scaler"])
def test_the_remedy_of_unscaling_outside_the_trace(bug):
    changes = [
        ("square_loss(weight, x))", "square_loss(weight, x), unscale_grad=False)"),
        ("range(2)", "range(3)"),
        ("\ngot, expected", "\n    scaler.unscale([weight])\ngot, expected"),
    ]
    output_of(script(f"megengine/{bug}", *changes), "megengine")


@pytest.mark.megengine
def test_the_remedy_of_running_synchronously():
    change = ("\nimages = ", "\nmge.config.async_level = 0\nimages = ")
    output_of(script("megengine/channel-sums-race", change), "megengine")


@pytest.mark.parametrize("bug", ["attention", "constants", "scalars", "schedule"])
def test_on_pytorch_keras_keeps_float64(bug):
    if find_spec("keras") and version("keras").startswith("3.15."):
        pytest.skip("Keras 3.15 has no float64")
    output_of(script(f"keras/float64-{bug}"), "keras", "torch", KERAS_BACKEND="torch")


@pytest.mark.torchrec
@pytest.mark.parametrize(
    ("bug", "old", "new"),
    [
        ("row-wise-mean-eps", "PoolingType.MEAN", "PoolingType.SUM"),
        ("row-wise-unequal-batches", "1 + rank", "2"),
        ("lookup-not-traceable", 'torch.compile(table, fullgraph=True, backend="aot_eager")', "table"),
    ],
    ids=["sum pooling", "equal batches", "eager lookup"],
)
def test_the_neighbouring_settings_of_torchrec_work(bug, old, new):
    output_of(script(f"torchrec/{bug}", (old, new)), "torchrec")


MASKED_ASSIGNMENT = """
import megengine as mge, numpy as np
mge.set_default_device("cpu0")
mask, spoiled = np.triu(np.ones((5, 5), bool), 1), 0
for _ in range(1000):
    x = mge.Tensor(np.zeros((5, 5), "float32"))
    x[mge.Tensor(mask)] = 7
    spoiled += int((x.numpy() != 7 * mask).any())
print(spoiled)
"""


@pytest.mark.megengine
def test_assigning_through_a_mask_leaves_the_other_elements_alone():
    if spoiled := int(output_of(MASKED_ASSIGNMENT, "megengine").splitlines()[-1]):
        pytest.xfail(f"{spoiled} of 1,000 were spoiled: an intermittent bug that no declaration describes")
