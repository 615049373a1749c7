import re
from pathlib import Path

import pytest


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    module.manual_seed(0)
    return module


@pytest.fixture
def examples():
    """The code blocks of a page in docs/. Unpack them all, so that a new one cannot go untested."""

    def blocks(page, language="python"):
        text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
        return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)

    return blocks
