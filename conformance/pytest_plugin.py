"""Options for `pytest --pyargs conformance.suite`. This loads in every project, so it imports nothing of ours."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("conformance", "train-conformance").addoption
    option("--conformance-backend", metavar="BACKEND", help="The backend that conformance.suite checks.")
    option("--conformance-device", default="cpu", metavar="DEVICE", help="cpu, cuda or cuda:N.")
    option("--conformance-mode", action="append", default=[], metavar="NAME", help="Repeatable.")
    option("--conformance-all", action="store_true", help="Every mode that the device allows.")
    option("--conformance-strict", action="store_true", help="Fail on conventions and known bugs too.")
    option("--conformance-known-bugs", type=Path, metavar="FILE", help="More conventions and known bugs.")
