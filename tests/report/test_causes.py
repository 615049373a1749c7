"""Failures are grouped by their cause, the widest first."""

import json

import pytest
from made_up import conformance, result, write

from conformance.results.finding import WORST, Finding


def causes(tmp_path, *runs):
    for number, results in enumerate(runs):
        write(tmp_path / str(number), results, f"backend{number}")
    document = json.loads(conformance("report", tmp_path, "--format", "json").stdout)
    wrong = [at for at, each in enumerate(document["results"]) if each["status"] in ("fail", "error")]
    assert sorted(at for cause in document["causes"] for at in cause["results"]) == wrong
    return document["causes"]


def failing(*diagnoses, family="a"):
    return [
        result(f"{family}/{at}", "fail", diagnosis=tuple(filter(None, each.split("|"))))
        for at, each in enumerate(diagnoses)
    ]


@pytest.mark.parametrize(
    ("diagnoses", "text"),
    [
        (
            ["A.lr is 0.01001 instead of 0.01", "A.lr is 0.003003 instead of 0.003"],
            "A.lr is 1.001 times the right value",
        ),
        (["A.eps is 0.0001 instead of 1e-08", "A.eps is 0.0001 instead of 0.01"], "A.eps is 0.0001"),
        (["A.decay is 0 instead of 0.1", "A.decay is 0 instead of 0.5"], "A.decay is 0"),
        (
            ["A.lr is 0.2 instead of 0.1", "B.lr is 0.02 instead of 0.01"],
            "A.lr and B.lr are 2 times the right value",
        ),
        (
            ["A.lr is 2 instead of 1", "A.lr is 4 instead of 2", "A.lr is 7 instead of 3"],
            "A.lr is 2 times the right value, in most cases",
        ),
        (["A.lr is 2 instead of 1", "A.lr is 7 instead of 3"], "A.lr is wrong, by an amount that varies"),
        (["a: so|b: thus", "b: thus", "c: hence|b: thus"], "b: thus"),
    ],
)
def test_one_mistake_is_one_cause(diagnoses, text, tmp_path):
    assert [(each["text"], each["also_fits"]) for each in causes(tmp_path, failing(*diagnoses))] == [
        (text, [])
    ]


def test_other_mistakes_stay_apart_and_the_widest_is_first(tmp_path):
    one = failing("A.lr is 2 instead of 1", "B.lr is 3 instead of 1", "z: so|y: thus", "z: so|y: thus")
    found = causes(tmp_path, one, failing("A.lr is 5 instead of 1", "z: so|y: thus"))
    assert [(each["results"], each["also_fits"]) for each in found] == [
        ([2, 3, 5], ["y: thus"]), ([0], []), ([1], []), ([4], []),
    ]  # fmt: skip


def test_an_unexplained_failure_is_presumed_only_in_the_same_run_stage_and_family(tmp_path):
    earlier = result("a/earlier", "fail", stage="forward")
    found = causes(tmp_path, [*failing("", "x: so"), earlier, *failing("", family="b")], failing(""))
    assert [(each["text"], each["results"], each["presumed"]) for each in found] == [
        ("x: so", [0, 1], [0]),
        ("stage forward: no known cause", [2], []),
        ("stage update: no known cause", [3], []),
        ("stage update: no known cause", [4], []),
    ]


def test_between_two_causes_nothing_is_presumed_and_nan_stays_apart(tmp_path):
    nan = Finding(stage="update", tensor="w", ok=False, score=WORST, message="nan, should be 1")
    found = causes(tmp_path, [*failing("x: so", "y: thus", ""), result("a/nan", "fail", failures=(nan,))])
    assert [each["text"] for each in found if not each["presumed"]] == [
        "x: so",
        "y: thus",
        "stage update: no known cause",
        "stage update: no known cause; values are NaN or infinite",
    ]


def test_errors_that_differ_in_their_numbers_are_one_cause(tmp_path):
    messages = ["Error: shape (3, 4)\nhere", "Error: shape (5, 6, 7)\nthere", "Error: dtype"]
    found = causes(tmp_path, [result(str(at), "error", message=each) for at, each in enumerate(messages)])
    assert [each["results"] for each in found] == [[0, 1], [2]]


@pytest.mark.parametrize("form", ["terminal", "markdown"])
def test_a_cause_is_listed_with_its_stage_and_families(form, tmp_path):
    write(tmp_path / "1", [*failing("a: narrow"), *failing(*["z: wide"] * 30, family="adam")])
    lines = [
        line
        for line in conformance("report", tmp_path, "--format", form).stdout.splitlines()
        if "; in a" in line
    ]
    assert ["z: wide (30" in line and "alpha cpu; stage update; in adam" in line for line in lines] == [
        True,
        False,
    ]
