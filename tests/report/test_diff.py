import pytest
from made_up import conformance, first_step, result, write

from conformance.results.finding import Finding

BIASED = "biased-running-variance: BatchNorm tracks the biased variance"
UNBIASED_NOW = f"was: {BIASED}\n    now: the standard formula instead (unbiased)"
ALIASES = ("state aliases live tensors",)


def off(stage, tensor):
    return Finding(stage=stage, tensor=tensor, ok=False, score=900.0, step=1)


SIDES = {
    "absent": None,
    "pass": result("it"),
    "drifted": result("it", score=6.5),
    "nudged": result("it", first_step=first_step(loss=1 + 1e-7)),
    "convention": result("it", "convention", conventions=(BIASED,)),
    "reworded": result("it", "convention", conventions=("biased-running-variance: other words",)),
    "conventions": result("it", "convention", conventions=(BIASED, "other: one more")),
    "known": result("it", "known", known_bugs=("bug: upstream",)),
    "unsupported": result("it", "unsupported", message="no such layer"),
    "inconclusive": result("it", "inconclusive", message="nothing was compiled"),
    "fail": result("it", "fail", diagnosis=(BIASED,)),
    "unexplained": result("it", "fail", contract=ALIASES),
    "further off": result("it", "fail", 5000.0, contract=ALIASES),
    "rounded otherwise": result("it", "fail", 905.0, contract=ALIASES),
    "another tensor": result("it", "fail", failures=(off("update", "param/w"), off("update", "param/v"))),
    "another stage": result("it", "fail", stages={s: off(s, "param/w") for s in ("update", "forward")}),
    "error": result("it", "error", message="TypeError: no\n  at line 3"),
}


def diff(tmp_path, old, new, **about_new):
    """Beside a case that stays the same."""
    write(tmp_path / "old", [result("steady"), *filter(None, [SIDES[old]])])
    later = {"started": "2026-03-02T12:00:00+00:00"} | about_new
    write(tmp_path / "new", [result("steady"), *filter(None, [SIDES[new]])], **later)
    return conformance("diff", tmp_path / "old", tmp_path / "new")


@pytest.mark.parametrize(
    ("old", "new", "status", "heading", "cause"),
    [
        ("pass", "fail", 1, "BROKE", f"now: {BIASED}"),
        ("pass", "unexplained", 1, "BROKE", "now: adapter: state aliases live tensors"),
        ("pass", "error", 1, "BROKE", "now: TypeError: no\n"),
        ("pass", "convention", 1, "BROKE", f"now: {BIASED}"),
        ("pass", "known", 1, "BROKE", "now: bug: upstream"),
        ("convention", "conventions", 1, "BROKE", "now: other: one more"),
        ("unsupported", "fail", 1, "BROKE", "rerun: conformance run x -k it"),
        ("absent", "fail", 1, "BROKE", f"cause: {BIASED}"),
        ("pass", "unsupported", 1, "NO LONGER CHECKED", "now: no such layer"),
        ("pass", "inconclusive", 1, "NO LONGER CHECKED", "now: nothing was compiled"),
        ("convention", "absent", 1, "NO LONGER CHECKED", "convention -> absent"),
        ("fail", "pass", 0, "Fixed", UNBIASED_NOW),
        ("convention", "pass", 0, "Fixed", UNBIASED_NOW),
        ("conventions", "convention", 0, "Fixed", "was: other: one more"),
        ("fail", "known", 0, "Changed", "fail -> known"),
        ("fail", "convention", 0, "Fixed", "fail -> convention"),
        ("error", "fail", 0, "Changed", "stages off: none -> update"),
        ("fail", "error", 1, "WORSE", "stages off: update -> none"),
        ("fail", "unexplained", 1, "WORSE", f"was: {BIASED}"),
        ("unexplained", "further off", 1, "WORSE", "first: it, stage update, param/w"),
        ("unexplained", "another tensor", 1, "WORSE", "first: it, stage update, param/v"),
        ("unexplained", "another stage", 1, "WORSE", "stages off: update -> update, forward"),
        ("unexplained", "rounded otherwise", 0, "Still wrong", "no known cause"),
        ("another tensor", "fail", 0, "Changed", f"now: {BIASED}"),
        ("fail", "inconclusive", 3, "Only in OLD", "NEW has inconclusive results"),
        ("fail", "fail", 0, "Still wrong", f"cause: {BIASED}"),
        ("fail", "absent", 0, "Only in OLD", "fail -> absent"),
        ("unsupported", "pass", 0, "Only in NEW", "unsupported -> pass"),
        ("pass", "drifted", 0, "Drifted", "update score 1 -> 6.5 of 8"),
        ("pass", "nudged", 0, "Drifted", "loss 1.0e-7 apart"),
    ],
)
def test_each_change_is_sorted_and_explained(old, new, status, heading, cause, tmp_path):
    done = diff(tmp_path, old, new)
    assert done.exit_code == status
    assert f"\n{heading} (1)\n" in done.stdout
    assert cause in done.stdout
    assert "it[eager]" in done.stdout
    assert "steady" not in done.stdout


@pytest.mark.parametrize(("old", "new"), [("pass", "pass"), ("unsupported",) * 2, ("convention", "reworded")])
def test_no_change(old, new, tmp_path):
    done = diff(tmp_path, old, new, versions={"alpha": "2.0", "extra": "1"})
    assert done.stdout.startswith("alpha cpu: alpha 1.0 -> 2.0, extra absent -> 1\n")
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (0, "No regression: 2 same")
    assert "WARNING" not in done.stdout


@pytest.mark.parametrize(
    ("about_new", "status", "warning"),
    [
        ({"planned": 9}, 3, "INTERRUPTED after 2 of 9"),
        ({"shards": 2}, 3, "MISSING SHARDS"),
        ({"references": "other"}, 0, "WARNING: OLD and NEW were judged against different references"),
        ({"started": "2026-01-01T00:00:00+00:00"}, 3, "NEW is an earlier run of the same versions"),
        ({"started": "2026-01-01", "versions": {"alpha": "2.0"}}, 0, "WARNING: NEW started before OLD"),
        ({"started": "2026-03-01T12:00:00+00:00"}, 3, "NOT RUN AGAIN (2)"),
    ],
)
def test_a_doubtful_side_is_labelled(about_new, status, warning, tmp_path):
    done = diff(tmp_path, "pass", "pass", **about_new)
    assert (done.exit_code, warning in done.stdout) == (status, True)


def test_a_backend_that_vanished_or_did_not_run_is_a_regression(tmp_path):
    for backend in ("alpha", "beta"):
        write(tmp_path / "old" / backend, [result("a")], backend)
    write(tmp_path / "new", [], not_run="no wheel")
    done = conformance("diff", tmp_path / "old", tmp_path / "new")
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (1, "2 REGRESSIONS: 2 no longer checked")
    assert "NEW: NOT RUN: no wheel" in done.stdout
    assert "NEW: NO SUCH RUN" in done.stdout


def test_modes_and_seeds_are_matched_apart(tmp_path):
    write(tmp_path / "old", [result("a", "fail"), result("a", mode="fused"), result("a", seed=2)])
    write(tmp_path / "new", [result("a"), result("a", "fail", mode="fused"), result("a", "fail", seed=2)])
    done = conformance("diff", tmp_path / "old", tmp_path / "new")
    assert done.stdout.splitlines()[-1] == "2 REGRESSIONS: 2 broke, 1 fixed"
    assert "in: a[fused], a[eager,seed=2]" in done.stdout


def test_sides_that_cannot_be_matched_exit_2(tmp_path):
    for folder, backend in {"twice/1": "alpha", "twice/2": "alpha", "other": "beta"}.items():
        write(tmp_path / folder, [result("a")], backend)
    causes = {"twice": "OLD has several runs", "other": "nothing to compare", "nowhere": "no such folder"}
    for old, cause in causes.items():
        done = conformance("diff", tmp_path / old, tmp_path / "twice" / "1")
        assert (done.exit_code, done.stdout, cause in done.stderr) == (2, "", True)
