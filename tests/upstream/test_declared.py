import re
from pathlib import Path

import pytest

from conformance.runner.backends import load_adapter
from conformance.runner.known_bugs import read_declarations


@pytest.mark.parametrize("framework", ["jax", "keras", "megengine", "mlx", "torch", "torchrec"])
def test_every_declared_bug_has_a_reproduction(framework):
    source = Path(__file__).with_name(f"test_{framework}_bugs.py").read_text("utf-8")
    adapter = load_adapter("keras_jax" if framework == "keras" else framework)
    declared = {bug.name for bug in read_declarations(adapter.declarations).bug}
    assert set(re.findall(r'\bbug\("(.+?)"', source)) == declared
