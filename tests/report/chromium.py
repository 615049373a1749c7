"""Headless Chromium from PATH, with no network of its own."""

import os
import shutil
from importlib.util import find_spec

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--window-size=1280,900",
)


def _browser():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def why_unavailable():
    found = _browser() and shutil.which("chromedriver") and find_spec("selenium")
    return "" if found else "the page needs Selenium, and chromium and chromedriver on PATH"


def start(profile):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = _browser()
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*_FLAGS, *as_root, f"--user-data-dir={profile}"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given a driver's path, Selenium does not start its manager, which downloads and sends statistics.
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
