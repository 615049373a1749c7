"""Headless Chromium from PATH, with no network of its own, and a report in it."""

import os
import shutil
from importlib.util import find_spec

from made_up import conformance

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


class Page:
    def __init__(self, browser, file):
        self.browser, self.file, self.run = browser, file, browser.execute_script

    def open(self, *sources, at=""):
        conformance("report", *sources, "-o", self.file)
        self.visit(self.file.as_uri() + at)

    def visit(self, address):
        """Anew, as someone who is sent it does."""
        self.browser.get("about:blank")
        self.browser.get(address)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def follow(self, words):
        self.browser.find_element("link text", words).click()

    def choose(self, selector, words):
        from selenium.webdriver.support.ui import Select

        Select(self.find(selector)).select_by_visible_text(words)

    def search(self, words):
        from selenium.webdriver import Keys

        self.find("#search").send_keys(Keys.CONTROL, "a", Keys.NULL, words)
        is_taken = "return !typing && new URLSearchParams(location.hash.slice(1)).get('search')"
        self.until(lambda: self.run(is_taken) == words)
        return self.cases

    def texts(self, selector):
        """Of what is displayed."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((node) => node.checkVisibility())
            .map((node) => node.textContent.replace(/\\s+/g, " ").trim())"""
        return self.run(script, selector)

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(*keys).perform()
        return self.browser.switch_to.active_element.accessible_name

    def until(self, condition):
        from selenium.webdriver.support.ui import WebDriverWait

        WebDriverWait(self.browser, 30, 0.02).until(lambda _: condition())

    def copy(self, within):
        """Presses the Copy button there, and gives what is then on the clipboard."""
        (button := self.find(f"{within} .copy")).click()
        self.until(lambda: button.text == "Copied")
        return self.run("return navigator.clipboard.readText()")

    def on_a_phone(self):
        phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)

    @property
    def cases(self):
        return self.texts("#matrix tbody th")
