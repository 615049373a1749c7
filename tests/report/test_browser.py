"""The HTML report, in headless Chromium."""

import os
from contextlib import suppress

import chromium
import pytest
from made_up import HOSTILE, conformance, first_step, result, write, write_hostile

from conformance.errors import printable
from conformance.report.view import STATUSES

pytestmark = pytest.mark.slow

with suppress(ImportError):  # the `browser` fixture then skips or fails
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.support.ui import Select, WebDriverWait

CAUSE = "eps-inside-root: eps is added inside the root"

# The lowest contrast of any text with what is behind it, by WCAG's formula.
LOWEST_CONTRAST = """
const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
function luminance(colour) {
  pen.fillStyle = colour;
  pen.fillRect(0, 0, 1, 1);
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
}
function behind(node) {
  const colour = getComputedStyle(node).backgroundColor;
  return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
}
const ratios = [...document.querySelectorAll("h1, a, th, .muted, .label, .sign, .link")].map((node) => {
  const [a, b] = [getComputedStyle(node).color, behind(node)].map(luminance);
  return (Math.max(a, b) + 0.05) / (Math.min(a, b) + 0.05);
});
return [Math.min(...ratios), luminance(behind(document.body))];
"""


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, folder):
        conformance("report", folder, "--format", "html", "-o", folder / "report.html")
        self.browser.get((folder / "report.html").as_uri())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent.trim())"
        return self.browser.execute_script(script, selector)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()
        return self.browser.switch_to.active_element.accessible_name

    @property
    def cases(self):
        return self.texts("#matrix tbody th")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if reason := chromium.why_unavailable():
        (pytest.fail if os.environ.get("CI_NEEDS_BROWSER") else pytest.skip)(reason)
    with chromium.start(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def page(browser):
    yield Page(browser)
    assert browser.get_log("browser") == []  # no script error, and nothing that the page's policy refused


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    passes = [result(f"sgd/{number}", score=1 + number / 20) for number in range(110)]
    alpha = [
        result("adam/eps", "fail", diagnosis=(CAUSE,), contract=("set_state does not stick",)),
        result("adam/eps", mode="fused"),
        result("norm", "convention", conventions=("biased: BatchNorm is biased",)),
        *passes,
    ]
    write(root / "1", alpha)
    beta = [
        result("adam/eps", first_step=first_step(loss=0.75)),
        result("lion", "unsupported", message="no Lion"),
    ]
    write(root / "2", [*beta, result("sgd/0")], "beta", planned=7)
    write(root / "3", [], "gamma", not_run="no wheel")
    return root


def test_headlines_plot_and_parity(page, folder):
    page.open(folder)
    assert page.find("h1").text == "1 of 116 results is wrong; warnings on 2 runs"
    alpha, beta, gamma = page.texts("#runs article")
    assert all(words in alpha for words in ("111 pass", "1 fail", "6.5 of 8", "alpha 1.0", "Linux x86_64"))
    assert "INTERRUPTED after 3 of 7" in beta
    assert "NOT RUN: no wheel" in gamma
    assert page.find("#error svg").accessible_name == "112 within the bound, 1 over it"
    marker, bound = (page.find(f"#error .{part}").rect for part in ("worst", "bound"))
    zero = page.find("#error .axis").rect["x"]
    share = (marker["x"] + marker["width"] / 2 - zero) / (bound["x"] - zero)
    assert share == pytest.approx(6.45 / 8, abs=0.02)
    assert page.texts("#parity tbody td")[1:3] == ["0", "0.25"]
    page.find("#error .link").click()
    assert page.find("#cell-title").text == "sgd/109"
    assert page.browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_filters_search_and_pages(page, folder):
    page.open(folder)
    assert page.texts("#matrix thead th") == ["alpha cpu", "beta cpu ⚠", "eager", "fused", "eager"]
    assert page.find("#shown").text == "Cases 1 to 100 of 113"
    page.find("#next").click()
    assert page.cases[-2:] == ["sgd/109", "lion"]
    page.find("#search").send_keys("ROOT inside")
    assert page.cases == ["adam/eps"]
    Select(page.find("#mode")).select_by_value("fused")
    assert page.find("#shown").text == "No case matches"
    page.find("[type=reset]").click()
    WebDriverWait(page.browser, 30, 0.05).until(lambda _: len(page.cases) == 100)
    Select(page.find("#status")).select_by_value("other")
    assert page.cases == ["adam/eps", "norm", "lion"]
    page.find("#runs article + article [data-status=pass]").click()
    assert (page.cases, page.texts("#matrix thead th")) == (["adam/eps", "sgd/0"], ["beta cpu ⚠", "eager"])
    page.find("#remarks [data-search^=biased]").click()
    assert page.cases == ["norm"]


def test_a_cell_by_keyboard_alone(page, folder):
    page.open(folder)
    page.browser.execute_script("document.querySelector('[type=reset]').focus()")
    assert page.press(Keys.TAB) == "adam/eps, alpha cpu eager: fail"
    assert page.press(Keys.RIGHT, Keys.RIGHT, Keys.RIGHT, Keys.DOWN) == "sgd/0, beta cpu eager: pass"
    page.press(Keys.LEFT, Keys.UP, Keys.UP, Keys.ENTER)
    shown = page.find("#cell").text
    expected = (
        CAUSE,
        "set_state does not stick",
        "param/w",
        "900 of 8",
        "3 of 5 elements off",
        "run x -k adam/eps",
    )
    assert [words for words in expected if words not in shown] == []
    assert page.press(Keys.ESCAPE) == "adam/eps, alpha cpu eager: fail"
    assert page.press(Keys.TAB) == "Previous"


def test_readable_in_light_and_dark_without_colour_and_on_a_phone(page, tmp_path):
    write(
        tmp_path / "1", [result(status, status, message="why " + "x" * 200) for status in STATUSES], planned=9
    )
    write(tmp_path / "2", [result("pass")], "beta")
    page.open(tmp_path)
    assert len(set(page.texts("#matrix tr > td:nth-child(2) button"))) == len(STATUSES)
    emulate = page.browser.execute_cdp_cmd
    for scheme in ("dark", "light"):
        emulate(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        contrast, background = page.browser.execute_script(LOWEST_CONTRAST)
        assert contrast >= 4.5
        assert (background < 0.1) == (scheme == "dark")
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    emulate("Emulation.setDeviceMetricsOverride", phone)
    width = page.browser.execute_script("return document.documentElement.scrollWidth")
    emulate("Emulation.clearDeviceMetricsOverride", {})
    assert width <= 360


def test_names_and_messages_stay_text(page, tmp_path):
    text = " ".join(HOSTILE)
    page.open(write_hostile(tmp_path, text))
    assert page.cases[0] == printable(text)
    assert page.texts("#runs h2")[0] == f"{printable(text)} cpu"
    page.find("#failures .link").click()
    assert printable(text) in page.cases
    page.press(Keys.ENTER)
    assert page.texts("#cell pre") == [printable(text)]
    assert (page.texts("img"), len(page.texts("script"))) == ([], 2)
