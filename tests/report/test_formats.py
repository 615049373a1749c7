"""What each format promises its readers."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from made_up import HOSTILE, SAMPLE, conformance, first_step, result, write, write_hostile
from markdown_it import MarkdownIt
from msgspec.structs import replace

from conformance.errors import printable
from conformance.report.json_document import schema
from conformance.report.view import STATUSES

SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "report.schema.json").read_text("utf-8"))


def report(folder, form, *options):
    return conformance("report", folder, "--format", form, *options).stdout


def test_the_published_schema_is_current():
    assert json.loads(json.dumps(schema())) == SCHEMA, (
        "run `python -m conformance.report.json_document > docs/report.schema.json`"
    )


def test_real_results_fit_the_schema_and_spoilt_ones_do_not(tmp_path):
    import jsonschema

    for copy in "12":
        assert conformance("run", "numpy", "-k", "sgd/mlp", "--out", tmp_path / copy).exit_code == 0
    document = json.loads(conformance("report", tmp_path, SAMPLE, "--format", "json").stdout)
    jsonschema.validate(document, SCHEMA)
    assert document["parity"][0]["update"]["worst"] == 0
    for spoilt in ({"status": "fine"}, {"diagnosis": None}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(document | {"results": [document["results"][0] | spoilt]}, SCHEMA)


def test_parity_measures_the_first_mode_of_shared_cases(tmp_path):
    write(tmp_path / "1", [*map(result, "abcd"), result("a", mode="later", first_step=first_step(9, 9, 9))])
    hidden = replace(first_step(), gradient=None)
    apart = [
        result("a", first_step=first_step(loss=0.999, update=0.99)),
        result("b", "convention", first_step=first_step(update=0.5)),
        result("c", first_step=hidden),
        result("d", "unsupported"),
    ]
    write(tmp_path / "2", apart, "beta")
    (pair,) = json.loads(report(tmp_path, "json"))["parity"]
    assert (pair["loss"]["cases"], pair["loss"]["median"]) == (3, 0)
    assert pair["loss"]["worst"] == pytest.approx(0.001)
    assert (pair["gradient"]["cases"], pair["gradient"]["worst"]) == (2, 0)
    assert pair["update"]["worst_case"] == "b"
    estimates = [pair["update"]["worst_passing"], pair["update"]["worst"]]
    assert estimates == pytest.approx([0.01, 0.5], rel=3 / 8)  # three standard deviations
    for form in ("terminal", "markdown"):
        assert "0, 1.0e-3, 1.0e-3" in report(tmp_path, form)
        assert "count-sketch" in report(tmp_path, form)


@pytest.mark.parametrize("form", ["terminal", "markdown", "html"])
def test_what_would_unlock_the_most_is_listed(form, tmp_path):
    write(tmp_path / "a", [result(case, "unsupported", missing_features=("adamw",)) for case in "abc"])
    assert all(words in report(tmp_path, form) for words in ("would unlock the most", "adamw", "3 more"))


def test_junit_has_a_test_per_result_and_counts_them(tmp_path):
    results = [result(status, status, message="why", diagnosis=("eps",)) for status in STATUSES]
    write(tmp_path / "a", [*results, result("pass", seed=3)], planned=9)

    def verdicts(*options):
        root = ElementTree.fromstring(report(tmp_path, "junit", *options))
        assert root.keys() == ["name", "tests", "failures", "errors"]  # the schema allows no `skipped` here
        counts = [*map(int, list(root.attrib.values())[1:]), int(root.find("testsuite").get("skipped"))]
        return counts, {test.get("name"): [inner.tag for inner in test] for test in root.iter("testcase")}

    assert verdicts() == (
        [9, 1, 2, 3],
        {
            "run: interrupted": ["error"],
            "pass[eager]": [],
            "pass[eager, seed 3]": [],
            "convention[eager]": ["system-out"],
            "known[eager]": ["skipped"],
            "unsupported[eager]": ["skipped"],
            "inconclusive[eager]": ["skipped"],
            "fail[eager]": ["failure"],
            "error[eager]": ["error"],
        },
    )
    assert verdicts("--strict")[0] == [9, 3, 2, 2]


def test_markdown_fits_a_comment_however_much_is_wrong(tmp_path):
    for run in range(60):
        long = f"{run} " + "€" * 300
        about = {"not_run": long, "note": long, "hardware": long, "planned": 99}
        results = [
            result("a", "fail", diagnosis=(long,), contract=(long,), stale=(long,)),
            result("b", "known", known_bugs=(long,), conventions=(long,)),
            result("c", "unsupported", message=long),
            result("d", "unsupported", missing_features=(long,)),
            result("e", "inconclusive", message=long),
        ]
        write(tmp_path / str(run), results, f"backend{run}", **about)
    text = report(tmp_path, "markdown")
    assert len(text.encode()) < 65_536
    assert text.startswith("## Conformance: 60 of 300 results are wrong; warnings on 60 runs")
    assert text.count("more, in the HTML report") == 13
    assert text.count("<details>") == text.count("</details>") == 9


@pytest.mark.parametrize("text", HOSTILE, ids=["html", "markdown", "rich", "control", "xml"])
def test_names_and_messages_stay_text(text, tmp_path):
    folder, shown = write_hostile(tmp_path / "hostile", text), printable(text)

    assert json.loads(report(folder, "json"))["results"][0]["case"] == text

    failure = ElementTree.fromstring(report(folder, "junit")).find(".//failure")
    assert (failure.get("message"), f"fits: {shown}" in failure.text) == (shown, True)

    other = write(tmp_path / "other", [result(text, mode=text)])
    for printed in (report(folder, "terminal"), conformance("diff", other, folder).stdout):
        assert f": {shown}\n" in printed
        assert printed.replace("\n", "").isprintable()

    blocks = MarkdownIt("commonmark").enable("table").parse(report(folder, "markdown"))
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert sum(token.type == "code_inline" and token.content == shown for token in inline) > 10
    assert all(token.type == "code_inline" for token in inline if shown[:6] in token.content)
    assert all(b.content.startswith(("<details>", "</details>")) for b in blocks if b.type == "html_block")
    assert [block.tag for block in blocks if block.type == "heading_open"] == ["h2", "h3"]
    assert sum(block.type == "fence" for block in blocks) == 4
    cells = [blocks[place + 1].children for place, block in enumerate(blocks) if block.type == "td_open"]
    assert [token.content for token in cells[4]] == [shown]  # the hardware, still in its column
