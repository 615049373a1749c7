"""What has been released keeps working, and nothing becomes public by accident."""

import subprocess
import sys

from surface import PINNED, surface


def test_the_public_names_and_flags_are_those_pinned():
    assert surface() == PINNED.read_text("utf-8").splitlines()


def test_help_and_the_pytest_plugin_load_nothing_heavy():
    code = "import sys, conformance.cli, conformance.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "msgspec", "rich", "jinja2"} & set(loaded)
