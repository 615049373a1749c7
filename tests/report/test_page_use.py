"""How the HTML report behaves, in headless Chromium."""

from contextlib import suppress

import pytest
from made_up import HOSTILE, checked, guide, result, write, write_check, write_hostile

from conformance.errors import printable
from conformance.report.view import STATUSES

pytestmark = pytest.mark.slow

with suppress(ImportError):  # the `browser` fixture then skips or fails
    from selenium.webdriver import Keys

CAUSE = "eps-inside-root: eps is added inside the root"
VIEWS = ("Summary", "Cases", "Porting", "Known bugs", "Gaps")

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
const hasText = (node) => [...node.childNodes].some((x) => x.nodeType === Node.TEXT_NODE && x.data.trim());
const nodes = [...document.querySelectorAll("body :not(svg *)")]
  .filter((x) => x.checkVisibility() && hasText(x));
const ratios = nodes.map((node) => {
  const [a, b] = [getComputedStyle(node).color, behind(node)].map(luminance);
  return (Math.max(a, b) + 0.05) / (Math.min(a, b) + 0.05);
});
return [Math.min(...ratios), luminance(behind(document.body))];
"""
# What is displayed beyond the screen's edge, or cut off by its own box.
OUT_OF_SIGHT = """
document.querySelectorAll("details").forEach((details) => (details.open = true));
const isHidden = (node) => node.getBoundingClientRect().right > document.documentElement.clientWidth + 0.5
  || (node.clientWidth > 0 && node.scrollWidth > node.clientWidth + 1);
const nodes = [...document.querySelectorAll("body :not(svg, svg *, select, input)")];
return nodes.filter((node) => node.checkVisibility() && isHidden(node))
  .map((node) => node.outerHTML.slice(0, 99));
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    judged = result("x").stages | {"reference": result("x").stages["update"]}  # so that witnesses are listed
    torch = [
        *(result(f"sgd/{number}", stages=judged) for number in range(110)),
        result("adam/eps", "fail", diagnosis=(CAUSE,), contract=("set_state does not stick",)),
        result("adam/eps", mode="fused"),
        result("lion", "fail", stages=judged),
        result("norm", "convention", conventions=("biased: BatchNorm is `biased`; remedy: pass nothing",)),
    ]
    write(root / "1", torch, "torch")
    jax = [
        result("adam/eps"),
        result("lion", "unsupported", message="it would fail to compile"),
        result("sgd/0", "fail", diagnosis=("the root is taken inside",)),
    ]
    write(root / "2", jax, "jax", planned=7)
    return root


def shown(page):
    controls = page.run(
        "return [...document.querySelectorAll('#filters [name]')].map((field) => field.value)"
    )
    return page.texts("[aria-current=page]"), controls, page.cases, page.texts("#cell-title")


def test_reloading_sending_and_going_back_keep_the_state(page, folder):
    page.open(folder)
    steps = [
        lambda: page.follow("Cases"),
        lambda: page.find("#next").click(),
        lambda: page.choose("#status", "fail or error"),
        lambda: page.search('"inside the" eps'),
        lambda: page.choose("#run", "torch cpu"),
        lambda: page.find("#matrix button").click(),
    ]
    history = [(page.browser.current_url, shown(page))]
    for step in steps:
        step()
        history.append((page.browser.current_url, shown(page)))
    assert len({str(state) for _, state in history}) == len(history)
    assert history[-1][1] == (
        ["Cases"],
        ['"inside the" eps', "wrong", "torch cpu", ""],
        ["adam/eps"],
        ["adam/eps"],
    )
    page.browser.refresh()
    assert shown(page) == history[-1][1]
    for _, state in history[-2::-1]:  # a search is one step, however many letters it has
        page.browser.back()
        page.until(lambda state=state: shown(page) == state)
    for address, state in history:
        page.visit(address)
        assert shown(page) == state


def test_a_closed_cell_and_cleared_filters_leave_the_address(page, folder):
    page.open(folder, at="#view=cases&status=fail&case=adam/eps&on=torch+cpu&in=eager")
    page.press(Keys.ESCAPE)
    page.until(lambda: page.browser.current_url.endswith("#view=cases&status=fail"))
    page.until(
        lambda: page.browser.switch_to.active_element.accessible_name == "adam/eps, torch cpu eager: fail"
    )
    page.follow("Summary")
    page.follow("Cases")
    assert page.cases == ["sgd/0", "adam/eps", "lion"]
    page.find("[type=reset]").click()
    assert page.browser.current_url.endswith("#view=cases")
    assert page.texts("#shown") == ["117 results in 113 cases; these are cases 1 to 100"]


def test_an_address_of_another_report_says_what_is_missing(page, folder):
    page.open(folder, at="#view=cases&run=mlx+cpu&case=gone&on=jax+cpu&in=eager&page=-4&constructor=%")
    assert page.texts("#lost") == [
        "The address names what this report does not have: mlx cpu; gone on jax cpu eager."
    ]
    assert page.texts("#shown") == ["No case matches"]


def test_search_finds_what_can_be_seen_and_nothing_else(page, folder):
    page.open(folder, at="#view=cases")
    found = {
        "jax fail": ["sgd/0"],  # not torch's failure that JAX witnesses, nor a message with that word
        'jax "fail"': ["sgd/0", "lion"],
        "ROOT inside": ["sgd/0", "adam/eps"],
        '"inside the root"': ["adam/eps"],
        'torch "inside the root" adam': ["adam/eps"],
        '"inside the root" jax': [],
        "“added  inside” param/w": ["adam/eps"],
        '"added ins': ["adam/eps"],
        '"is biased"': ["norm"],
        "no known cause": ["lion"],
        '"jax cpu: the root"': ["sgd/0"],
        "fused": ["adam/eps"],
        "witnessed": [],
        "nothing": [],  # a remedy, which only the cell shows
    }
    assert {words: page.search(words) for words in found} == found
    for words in ("inside", "stick", "compile"):
        page.search(words)
        assert all(words in row for row in page.texts("#matrix tbody tr"))


def test_a_key_that_is_held_down_loses_no_letter(page, folder):
    page.open(folder, at="#view=cases")
    assert page.search("x" * 300) == []


def test_cases_that_were_not_run_are_marked_and_can_be_filtered(page, folder):
    page.open(folder, at="#view=cases")
    assert "" not in page.texts("#matrix tbody td:not(.notes)")
    page.choose("#status", "not run")
    assert page.texts("#shown")[0].startswith(f"{3 * 113 - 117} cells in 112 cases")
    page.find("[type=reset]").click()
    assert page.search("norm jax not run") == ["norm"]
    page.find("#matrix button").click()
    assert page.texts("#cell p")[:2] == ["○ not run on jax cpu, mode eager", "INTERRUPTED after 3 of 7"]


def test_what_a_missing_shard_would_have_run_is_not_run(page, tmp_path):
    shard = write(tmp_path / "shard-1-of-2", [result("a")], shards=2)
    (shard / "plan.json").write_text('[["a", "eager", 0], ["b", "eager", 0], ["a", "fused", 0]]')
    page.open(tmp_path, at="#view=cases&status=not+run")
    assert (page.cases, page.texts("#shown")) == (["a", "b"], ["3 cells in 2 cases"])


def test_everything_by_keyboard_alone(page, folder):
    page.open(folder)
    assert page.press(Keys.TAB, Keys.TAB, Keys.ENTER, *[Keys.TAB] * 4).strip() == "Search"
    page.press("a")
    page.until(lambda: "search=a" in page.browser.current_url)
    assert page.press(*[Keys.TAB] * 5) == "sgd/0, torch cpu eager: pass"
    assert page.press(Keys.DOWN, *[Keys.RIGHT] * 3) == "adam/eps, jax cpu eager: pass"
    assert page.press(*[Keys.LEFT] * 3, Keys.ENTER) == "Close"
    expected = (CAUSE, "set_state does not stick", "param/w", "900 of 8", "3 of 5 elements off")
    assert [words for words in expected if words not in page.find("#cell").text] == []
    page.press(Keys.TAB, Keys.TAB, Keys.ENTER)
    page.until(lambda: page.texts("#cell .copy") == ["Copied"])
    assert page.run("return navigator.clipboard.readText()") == "conformance run x -k adam/eps"
    assert page.press(Keys.TAB) == "torch cpu fused: pass"
    page.press(Keys.ENTER)
    assert page.texts("#cell p")[0] == "✓ pass on torch cpu, mode fused"
    assert page.press(Keys.ESCAPE) == "adam/eps, torch cpu eager: fail"
    assert page.press(Keys.TAB) == "Previous"


def test_without_a_clipboard_the_command_is_selected(page, folder):
    page.open(folder)
    page.run("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    page.find(".copy").click()
    page.until(lambda: page.find(".copy").text == "Selected")
    assert page.run("return getSelection().toString().trim()") == "conformance run x -k adam/eps"


@pytest.fixture
def crowded(tmp_path):
    """Every status and part, with long names and many columns, of which the last fails."""
    long = "a-case-with-a-long-name/" * 4
    said = {
        "message": "why " + "x" * 200,
        "known_bugs": ("late: it is late",),
        "conventions": ("eps: inside",),
    }
    write(
        tmp_path / "in/1", [result(long + each, each, **said) for each in STATUSES], planned=9, guide=guide()
    )
    modes = [result(long, mode=f"a-long-mode-{number}") for number in range(20)]
    write(tmp_path / "in/2", [*modes, result(long + "pass"), result(long, "fail", mode="last")], "beta")
    return tmp_path / "in", write_check(tmp_path / "step.json", checked({long: 1, "head": 99}))


def every_part(page):
    for view in VIEWS:
        page.follow(view)
        yield view
    for status in ("known", "fail"):
        page.follow("Cases")
        page.run("arguments[0].scrollIntoView({block: 'nearest'})", cell := page.find(f"#matrix .{status}"))
        cell.click()
        yield status
        page.find("#close").click()


def test_on_a_phone_nothing_is_cut_off_and_failures_come_first(page, crowded):
    page.on_a_phone()
    page.open(*crowded)
    assert {part: hidden for part in every_part(page) if (hidden := page.run(OUT_OF_SIGHT))} == {}
    assert page.texts("#matrix tbody th + td")[:3] == [
        "✕ alpha cpu eager",
        "! alpha cpu eager",
        "✕ beta cpu last",
    ]


def test_among_many_columns_a_failing_one_is_in_view(page, tmp_path):
    write(tmp_path / "1", [result("a", "pass" if at < 50 else "fail", mode=f"m{at}") for at in range(51)])
    page.open(tmp_path, at="#view=cases")
    on_top = """const {x, y} = arguments[0].getBoundingClientRect();
        return document.elementFromPoint(x + 5, y + 5) === arguments[0]"""
    assert [page.run(on_top, page.find(f"#matrix .sign.{each}")) for each in ("pass", "fail")] == [
        False,
        True,
    ]


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_all_text_is_readable_and_no_status_needs_its_colour(page, crowded, scheme):
    media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
    page.open(*crowded)
    for part in every_part(page):
        contrast, background = page.run(LOWEST_CONTRAST)
        assert contrast >= 4.5, part
        assert (background < 0.1) == (scheme == "dark")
    assert len(set(page.texts("#matrix button"))) == len([*STATUSES, "not run"])


def test_names_and_messages_stay_text(page, tmp_path):
    text = " ".join(HOSTILE)
    seen = " ".join(printable(text).split())
    check = write_check(tmp_path / "step.json", checked({text: 99}, diagnosis=(text,), notes=(text,)))
    page.open(write_hostile(tmp_path / "in", text), check)
    assert page.texts("#runs h2")[0] == f"{seen} cpu"
    assert page.texts(".first-wrong") == [seen]
    page.find("#failures dd .count").click()
    page.find("#matrix button").click()
    page.browser.refresh()
    assert (page.cases, page.texts("#cell-title"), page.copy("#rerun")) == ([seen], [seen], printable(text))
    page.find("#close").click()
    page.follow("Porting")
    links = page.run("return [...document.links].map((link) => link.protocol)")
    assert (set(links), page.run("return [document.images.length, document.scripts.length]")) == (
        {"file:"},
        [0, 2],
    )
    assert page.run("return performance.getEntriesByType('resource')") == []
