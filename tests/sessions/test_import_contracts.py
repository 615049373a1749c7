"""The import contracts can fail. That the source keeps them is checked by `nox -s lint`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="import-linter needs Python 3.11")

LAYERS = "Imports point one way"
CORE = "Only frameworks/ imports a framework, and nothing imports an adapter"
JUDGE = "The judge does not know where values come from"
PLAIN = "The spec does no I/O, and the faults do no judging"
ADAPTERS = "Adapters cannot see the answers"


@pytest.mark.parametrize(
    ("package", "line", "broken"),
    [
        ("conformance/judge", "import torch", {CORE}),
        ("conformance/cli", "from conformance.adapters import jax", {CORE}),
        ("conformance/oracle", "import conformance.judge", {LAYERS}),
        ("conformance/tensors", "import conformance.weights", {LAYERS}),
        ("conformance/judge", "import conformance.oracle", {JUDGE}),
        ("conformance/faults", "import conformance.judge", {PLAIN}),
        ("conformance/frameworks", "import torch", set()),
        ("adapters/torch", "import conformance.oracle", {ADAPTERS}),
        ("adapters/torch", "from .. import array_api", {ADAPTERS}),
        ("adapters/jax", "from ... import references", {ADAPTERS}),
        ("adapters/megengine", "import conformance.faults", {ADAPTERS}),
        ("adapters/array_api", "import conformance.judge", {ADAPTERS}),
        ("adapters/array_api", "import conformance.oracle", set()),
        ("adapters/torch", "import torch, conformance.adapter, conformance.errors, conformance.spec", set()),
    ],
)
def test_a_planted_import(checkout: Path, package: str, line: str, broken: set[str]) -> None:
    (checkout / package / "planted.py").write_text(line)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    lint = subprocess.run(
        [sys.executable, ".ci/lint_imports.py"],
        cwd=checkout,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )

    assert {
        name for name in (LAYERS, CORE, JUDGE, PLAIN, ADAPTERS) if f"{name} BROKEN" in lint.stdout
    } == broken, lint.stdout
    assert lint.returncode == (1 if broken else 0), lint.stdout + lint.stderr
