import os
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))  # for made_up.py and chromium.py

import chromium


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if reason := chromium.why_unavailable():
        (pytest.fail if os.environ.get("CI_NEEDS_BROWSER") else pytest.skip)(reason)
    with chromium.start(tmp_path_factory.mktemp("profile")) as started:
        started.execute_cdp_cmd(
            "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
        )
        yield started


@pytest.fixture
def page(browser, tmp_path):
    yield chromium.Page(browser, tmp_path / "report.html")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    assert browser.get_log("browser") == []  # no script error, and nothing that the page's policy refused
