"""What has been released keeps working, and nothing becomes public by accident."""

import ast
import subprocess
import sys

import pytest
from manual import ROOT
from surface import PINNED, surface


def test_the_public_names_and_flags_are_those_pinned():
    assert surface() == PINNED.read_text("utf-8").splitlines()


@pytest.mark.parametrize("backend", ["jax", "keras", "megengine", "mlx", "torch"])
def test_an_adapter_needs_only_public_names(backend):
    public = {line.partition("(")[0] for line in surface()} | {"conformance.spec"}
    nodes = (
        node
        for file in (ROOT / "adapters" / backend).glob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
    )
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and not node.level)
    used = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    assert {name for name in used if name.startswith("conformance.")} <= public


def test_help_and_the_pytest_plugin_load_nothing_heavy():
    code = "import sys, conformance.cli, conformance.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "msgspec", "rich", "jinja2"} & set(loaded)
