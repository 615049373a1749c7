"""Results to report on, and the command in this process."""

from pathlib import Path

import msgspec
import numpy as np
from click.testing import CliRunner

from conformance.cli import main
from conformance.cli.report import installed_references
from conformance.results.case import CaseResult
from conformance.results.check import CheckResult, LayerScores
from conformance.results.finding import Finding
from conformance.results.guide import Bug, Difference, Guide
from conformance.results.run import Run
from conformance.results.sketch import FirstStep, sketch

# Written by `conformance run`. Every later release has to open it.
SAMPLE = Path(__file__).parent / "samples" / "format-1"
FORMATS = ("terminal", "html", "markdown", "json", "junit")
INSTALLED = installed_references()

HOSTILE = (
    "</script><img src=x onerror=alert(1)><!--",
    "a|b\\|c `d` ``` **e** _f_ [g](h) <b>i</b> &amp; @j #1 :smile: www.example.com",
    "[bold red]rich[/] [/nothing]",
    "esc\x1b[2J nul\x00 bell\x07 \u202eback \uffff\r# heading",
    '"]]> {{ 7 * 7 }} ü',
)


def conformance(*arguments):
    """An exception is raised here, so that it cannot pass for exit status 1."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def first_step(loss=1.0, gradient=1.0, update=1.0):
    """Two of these are as far apart as their factors."""
    vector, origin = np.linspace(1, 2, 300), {"w": np.zeros(300)}
    return FirstStep(
        loss=loss,
        gradient=sketch({"w": gradient * vector}, origin),
        update=sketch({"w": update * vector}, origin),
    )


def result(case, status="pass", score=None, **fields):
    off = status in ("fail", "known")
    message = "3 of 5 elements off" * off
    score = score or (900.0 if off else 1.0)
    worst = Finding(stage="update", tensor="param/w", ok=not off, score=score, step=1, message=message)
    usual = {"backend": "", "device": "cpu", "mode": "eager", "rerun": f"conformance run x -k {case}"}
    if status not in ("unsupported", "error"):
        usual |= {"stages": {"update": worst}, "witnesses": ("torch", "jax"), "first_step": first_step()}
    if off:
        usual |= {"stage": "update", "failures": (worst,)}
    return CaseResult(case=case, status=status, **usual | fields)


def hostile_results(text):
    worst = Finding(stage=text, tensor=text, ok=False, message=text, score=9.0)
    said = {"mode": text, "rerun": text, "evidence": text, "contract": (text,), "stale": (text,)}
    return [
        result(text, "fail", diagnosis=(text,), stages={text: worst}, failures=(worst,), **said),
        result(f"{text}/error", "error", message=f"{text}\n{text}"),
        result(f"{text}/known", "known", known_bugs=(text,), conventions=(text,)),
        result(f"{text}/lacking", "unsupported", message=text, missing_features=(text,)),
        result(f"{text}/unsupported", "unsupported", message=text),
    ]


def write(folder, results, backend="alpha", **fields):
    usual = {
        "versions": {backend: "1.0"},
        "hardware": "Linux x86_64",
        "references": INSTALLED,
        "started": "2026-03-01T12:00:00+00:00",
        "planned": len(results),
    }
    folder.mkdir(parents=True)
    (folder / "run.json").write_bytes(
        msgspec.json.encode(Run(backend=backend, device="cpu", **usual | fields))
    )
    own = [msgspec.structs.replace(one, backend=backend) for one in results]
    (folder / "results.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(own))
    return folder


def write_hostile(folder, text):
    """Two runs, so that there is a pair, and one that did not run."""
    about = {"versions": {text: text}, "hardware": text, "note": text, "started": text, "references": text}
    said = {"summary": text, "remedy": text, "modes": text, "versions": text}
    declared = Guide(
        install=text,
        differences=(Difference(subject=text, fault=text, standard=text, formula=text, **said),),
        bugs=(Bug(name=text, report=f"javascript:{text}", script=text, **said),),
    )
    write(folder / "a", hostile_results(text), text, guide=declared, **about)
    write(folder / "b", hostile_results(text))
    write(folder / "c", [], "absent", not_run=text)
    return folder


def guide():
    eps = Difference(subject="Eps", fault="eps", summary="inside", standard="√v + eps", formula="√(v + eps)")
    report = "https://example.org/a-framework/a-framework/issues/123456789"
    late = Bug(name="late", summary="it is late", report=report, script="print(" + "1, " * 50 + ")")
    return Guide(install="pip install alpha==1.0", differences=(eps,), bugs=(late,))


def checked(scores, stage="gradient", **fields):
    """A check of a model whose layers have these scores."""
    rows = [
        Finding(stage=stage, tensor=name, ok=x <= 8, score=x, state="agrees" if x <= 8 else "differs")
        for name, x in scores.items()
    ]
    layers = tuple(LayerScores(row.tensor, {stage: row}) for row in rows)
    verdict = {"status": "pass"} if all(row.ok for row in rows) else {"status": "fail", "stage": stage}
    return CheckResult(
        check="step", rows=tuple(rows), layers=layers, **{"in_running_order": True} | verdict | fields
    )


def write_check(file, check):
    file.write_text(check.to_json(), "utf-8")
    return file
