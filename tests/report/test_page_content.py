"""What the HTML report says, in headless Chromium."""

import pytest
from made_up import SAMPLE, checked, first_step, guide, result, write, write_check
from msgspec.structs import replace

from conformance.results.finding import WORST, Finding
from conformance.results.guide import Bug, Difference, Guide

pytestmark = pytest.mark.slow


def test_headlines_plot_and_parity(page, tmp_path):
    passes = [result(f"sgd/{number}", score=1 + number / 20) for number in range(109)]
    near = Finding(stage="forward", tensor="loss", ok=True, score=7.9)
    wrong = [result(status, status) for status in ("fail", "known")]
    wrong = [replace(each, stages=each.stages | {"forward": near}) for each in wrong]
    write(tmp_path / "1", [*passes, *wrong])
    write(
        tmp_path / "2", [result("sgd/0"), result("fail", first_step=first_step(loss=0.75))], "beta", planned=7
    )
    write(tmp_path / "3", [], "gamma", not_run="no wheel")
    page.open(tmp_path)
    assert page.find("h1").text == "1 of 113 results is wrong; warnings on 2 runs"
    alpha, beta, gamma = page.texts("#runs article")
    assert all(words in alpha for words in ("109 pass", "1 fail", "alpha 1.0", "Linux x86_64"))
    assert "INTERRUPTED after 2 of 7" in beta
    assert "NOT RUN: no wheel" in gamma
    # A stage that holds in a result that does not is no second "worst passing".
    assert "Worst passing score 6.4 of 8" in alpha
    assert page.texts("#error a") == ["6.4", "1.0"]
    plot = "#error figure:has(a)"
    assert page.find(f"{plot} svg").accessible_name == "109 pass, 2 over the bound"
    marker, bound, axis = (page.find(f"{plot} .{part}").rect for part in ("worst", "bound", "axis"))
    share = (marker["x"] + marker["width"] / 2 - axis["x"]) / (bound["x"] - axis["x"])
    assert share == pytest.approx(6.4 / 8, abs=0.02)
    assert page.texts("#parity tbody td")[1:3] == ["0", "0.25"]
    page.find("#error a").click()
    assert page.texts("#cell-title") == ["sgd/108"]


def test_a_score_that_is_no_number_is_not_shown_as_one(page, tmp_path):
    said = {
        "worst at [0]: nan, should be 1": "NaN",
        "-inf, should be 1": "not finite",
        "missing": "off the scale",
    }
    found = tuple(Finding(stage="update", tensor="w", ok=False, score=WORST, message=each) for each in said)
    write(tmp_path / "1", [result("a", "fail", failures=found, stages={"update": found[0]})])
    check = write_check(tmp_path / "step.json", checked({"a": 1, "b": WORST}))
    page.open(tmp_path / "1", check, at="#case=a&on=alpha+cpu&in=eager")
    assert page.texts("#cell td:has(.gauge)") == [*said.values(), "NaN"]
    assert "e+99" not in page.run("return document.querySelector('main').textContent + cell.textContent")


def test_backticks_are_code_in_prose_and_stay_in_commands(page, tmp_path):
    said = {"conventions": ("x: it has `eps`; remedy: pass `a=1`",), "known_bugs": ("y: `f` is wrong",)}
    write(tmp_path / "1", [result("a", "fail", diagnosis=("run `this`",), rerun="echo `date`", **said)])
    page.open(tmp_path / "1", at="#view=cases&case=a&on=alpha+cpu&in=eager")
    assert page.texts("#cell code") == ["this", "f", "eps", "a=1"]
    assert page.copy("#rerun") == "echo `date`"
    page.find("#close").click()
    for view in ("Summary", "Cases", "Porting", "Known bugs"):
        page.follow(view)
        assert "`" not in page.find("main").text.replace("echo `date`", "")
        assert page.texts("main code")


def test_a_known_bug_leads_with_what_goes_wrong_and_ends_with_its_backtrace(page, tmp_path):
    bug = replace(
        guide().bugs[0], versions="alpha 0.9, 1.0", standing="reported", script="if 1:\n\tprint(1)\n"
    )
    declared = replace(guide(), bugs=(bug, Bug(name="other", summary="it is elsewhere")))
    raised = "RuntimeError: no\nTraceback (most recent call last):"
    write(
        tmp_path / "1",
        [result("a", "known", known_bugs=("late: it is late",), message=raised)],
        guide=declared,
    )
    page.open(tmp_path / "1", at="#case=a&on=alpha+cpu&in=eager")
    shown = page.find("#cell").text
    parts = [
        "Known bug: it is late",
        "alpha 0.9, 1.0",
        bug.report,
        "print(1)",
        "pip install",
        "What the framework raised",
    ]
    assert sorted(parts, key=shown.index) == parts
    assert "Traceback" not in shown
    assert page.find("#cell a[rel]").get_attribute("href") == bug.report
    assert page.copy(".known-bug") == "if 1:\n\tprint(1)"

    page.find("#close").click()
    page.follow("Known bugs")
    assert page.texts(".bug summary, #view-bugs h3") == [
        "it is late 1 result", "Declared for these versions, and not shown by this run", "it is elsewhere",
    ]  # fmt: skip
    page.find(".bug summary span").click()
    page.visit(page.browser.current_url)
    assert page.texts(".bug pre") == ["if 1: print(1)", "pip install alpha==1.0"]


def differing(subject, fault, formula, **more):
    return Difference(subject=subject, fault=fault, summary=fault, standard="usual", formula=formula, **more)


def sides(page, subject):
    titles = page.texts("#port .difference h3")
    return page.texts("#port .side")[2 * titles.index(subject) :][:2]


def test_a_port_claims_a_formula_only_where_results_show_it(page, tmp_path):
    subjects = ["ties", "both", "shown", "lacked", "wrong", "unrun"]
    ours = [differing(each, each, f"odd {each}", remedy="pass `x`" * (each == "shown")) for each in subjects]
    results = [result(each, "convention", conventions=(f"{each}: so",)) for each in subjects]
    write(tmp_path / "1", results, guide=Guide(install="", differences=tuple(ours)))
    theirs = differing("ties", "shared", "shares"), ours[1]
    results = [
        result("shown"),
        result("lacked", "unsupported", message="it has none"),
        result("wrong", "fail"),
    ]
    write(tmp_path / "2", results, "beta", guide=Guide(install="", differences=theirs))
    page.open(tmp_path, at="#view=porting&from=beta+cpu&to=alpha+cpu")

    assert sorted(page.texts("#port .difference h3")) == sorted({*subjects} - {"both"})
    assert sides(page, "shown") == [
        "beta cpuusualThe spec's formula, as its results show.",
        "alpha cpuodd shownshownRemedy: pass xShown by 1 result.",
    ]
    assert [("shares" in each, "odd ties" in each) for each in sides(page, "ties")] == [
        (True, False),
        (False, True),
    ]
    assert (
        sides(page, "lacked")[0]
        == "beta cpuIt cannot run the cases that show this, such as lacked: it has none"
    )
    assert "it is wrong in cases" in sides(page, "wrong")[0]
    assert "these runs do not show" in sides(page, "unrun")[0]

    page.find("#swap").click()
    page.browser.refresh()
    assert sides(page, "shown")[0].startswith("alpha cpu")
    page.find(".alike summary").click()
    assert page.texts(".alike h3") == ["both"]


def test_a_default_is_not_given_to_a_backend_that_lacks_the_feature(page, tmp_path):
    cases = ["has", "lacks", "unrun"]
    ours = [
        Difference(subject=x, standard="eps = 1", formula="eps = 2", remedy="pass 1", case=x) for x in cases
    ]
    results = [result(x, "convention", conventions=("some: so",)) for x in cases]
    write(
        tmp_path / "1",
        results,
        guide=Guide(install="", differences=(*ours, differing("some", "some", "odd"))),
    )
    write(tmp_path / "2", [result("has"), result("lacks", "unsupported", message="it has none")], "beta")
    page.open(tmp_path, at="#view=porting&from=alpha+cpu&to=beta+cpu")
    has, lacks, unrun, some = (sides(page, subject)[1] for subject in (*cases, "some"))
    assert ["eps = 1" in each for each in (has, lacks)] == [True, False]
    assert ["do not show" in each for each in (has, unrun)] == [False, True]
    assert some.endswith("cases that it cannot run, such as lacks: it has none")


def test_a_released_run_shows_the_declarations_that_its_results_name(page, tmp_path):
    write(
        tmp_path / "1",
        [result("a", "convention", conventions=("rmsprop-eps-inside-root: so; remedy: this",))],
    )
    page.open(SAMPLE, tmp_path / "1", at="#view=porting&to=alpha+cpu")
    assert len([each for each in page.texts("#port .label") if "stored no declarations" in each]) == 2
    assert ["√(v + eps)" in each for each in page.texts("#port .formula")] == [False, True]
    assert page.texts("#port .remedy") == ["Remedy: this"]
    page.follow("Known bugs")
    page.find(".bug summary span").click()
    assert "foreach-nesterov-gradient" in page.texts(".bug dd")


@pytest.mark.parametrize(("stage", "first"), [("forward", "b"), ("gradient", "c")])
def test_the_plot_marks_where_each_pass_first_goes_wrong(page, tmp_path, stage, first):
    page.open(write_check(tmp_path / "step.json", checked({"z": 0, "b": 900, "c": 9, "a": 7}, stage)))
    assert page.texts(".first-wrong") == [first]
    dots = [each.rect for each in page.browser.find_elements("css selector", ".point circle")]
    bound, mark = page.find(".layers .bound").rect, page.find(".layers .mark").rect
    assert sorted(dots, key=lambda dot: dot["x"]) == dots
    assert [dot["y"] + dot["height"] / 2 < bound["y"] for dot in dots] == [False, True, True, False]
    marked = min(dots, key=lambda dot: abs(dot["x"] - mark["x"]))
    assert "zbca"[dots.index(marked)] == first


def test_an_unknown_order_is_not_called_the_running_order(page, tmp_path):
    page.open(write_check(tmp_path / "step.json", checked({"a": 99}, in_running_order=False)))
    assert page.texts(".check h3") == ["Score by layer, as the model lists them"]
    assert "first wrong" not in page.find(".check").text
