"""What has been released keeps working, and nothing becomes public by accident."""

import ast
import re
import subprocess
import sys
from itertools import pairwise

import pytest
from manual import ROOT
from surface import PINNED, surface

from conformance import spec
from conformance.cases import catalogue


def test_the_public_names_and_flags_are_those_pinned():
    assert surface() == PINNED.read_text("utf-8").splitlines()


def documented(file):
    """From the source, where a type alias has its docstring in the next statement."""
    for node, after in pairwise([*ast.parse(file.read_bytes()).body, None]):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(after, ast.Expr):
            yield ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])


def test_every_name_of_the_spec_has_a_docstring():
    found = {name for file in ROOT.glob("conformance/spec/**/*.py") for name in documented(file)}
    assert not set(spec.__all__) - found


@pytest.mark.parametrize("kind", spec.Optimizer.__args__)
def test_an_optimizer_is_public_and_says_what_each_slot_holds(kind):
    used = (case.optimizer for case in catalogue().values() if type(case.optimizer) is kind)
    slots = {slot for optimizer in used for shape in ((4,), (4, 4)) for slot in optimizer.slots(shape)}
    assert kind.__name__ in spec.__all__
    assert slots == set(re.findall(r"`(\w+)`\s+(?:is|holds|counts)\b", kind.__doc__)), "write: `slot` is ..."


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
