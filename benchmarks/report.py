"""How reports grow with the number of results: 20,000 against 2,000, in one run.

    python benchmarks/report.py [DIR]

The results under DIR, or those of a fresh NumPy run, are repeated over 8 backends and 5 modes. Linear growth
is a ratio of 10. With Selenium, Chromium and its driver, the page is timed too.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from msgspec.structs import replace

from conformance.report.changes import compare_runs
from conformance.report.changes_text import describe
from conformance.report.folders import read_runs
from conformance.report.json_document import as_json
from conformance.report.junit import as_junit
from conformance.report.markdown import as_markdown
from conformance.report.page import as_html
from conformance.report.terminal import as_text
from conformance.report.view import Report
from conformance.results.run import RunResults

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "report"))
from chromium import start, why_unavailable

BACKENDS, MODES, ROUNDS = 8, 5, 3
SIZES = (2_000, 20_000)
WRITERS: dict[str, Callable[[Report], object]] = {
    "terminal": as_text,
    "html": as_html,
    "markdown": as_markdown,
    "json": as_json,
    "junit": lambda report: as_junit(report, strict=False),
    "diff": lambda report: describe(compare_runs(report, report)),
}
# Each is done in the page, in turn, and is timed until the next frame has been drawn.
ACTIONS = {
    "show the cases": "document.querySelector('[data-view=cases]').click()",
    "search": "set('search', 'backend a', 'input')",
    "filter by status": "set('status', 'other', 'change')",
    "open a cell": "matrix.querySelector('button').click()",
    "show a port": "byId('close').click(); document.querySelector('[data-view=porting]').click()",
}
TIMED = """
const done = arguments[0], start = performance.now();
const set = (id, value, type) => {
  byId(id).value = value;
  byId(id).dispatchEvent(new Event(type, {bubbles: true}));
};
%s;
requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
"""


def repeated(real: list[RunResults], size: int) -> list[RunResults]:
    outcomes = []
    for number, source in enumerate(islice(cycle(o for o in real if o.results), BACKENDS)):
        backend, count = f"backend{number}", size // BACKENDS // MODES
        # Spread over the whole run, so that both sizes have the same mix of statuses.
        cases = (source.results[place * len(source.results) // count] for place in range(count))
        results = [
            replace(result, backend=backend, case=f"{result.case}-{place}", mode=f"mode{mode}")
            for place, result in enumerate(cases)
            for mode in range(MODES)
        ]
        results = [
            replace(r, rerun=f"conformance run {backend} --mode {r.mode} -k {r.case}") for r in results
        ]
        outcomes.append(RunResults(replace(source.run, backend=backend, planned=len(results)), results))
    return outcomes


def writing(outcomes: list[RunResults]) -> dict[str, float]:
    figures = {}
    for name, write in WRITERS.items():
        before = time.process_time()
        write(Report(outcomes))
        figures[f"write {name}, CPU ms"] = 1000 * (time.process_time() - before)
    return figures


def browsing(browser, page: Path) -> dict[str, float]:
    browser.get("about:blank")
    browser.get(page.as_uri())
    loaded = "return performance.getEntriesByType('navigation')[0].domComplete"
    figures = {"load the page, ms": browser.execute_script(loaded) + browser.execute_async_script(TIMED % "")}
    for name, action in ACTIONS.items():
        figures[f"{name}, ms"] = browser.execute_async_script(TIMED % action)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, nargs="?", metavar="DIR")
    results = parser.parse_args().results
    rounds: dict[int, list[dict[str, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        if results is None:
            run = [sys.executable, "-m", "conformance", "run", "numpy", "-k", "adam", "--out", folder]
            subprocess.run(run, check=True, stdout=subprocess.DEVNULL)
        real = read_runs([results or Path(folder)])
        for size in SIZES:
            outcomes, page = repeated(real, size), Path(folder, f"{size}.html")
            page.write_text(as_html(Report(outcomes)), "utf-8")
            rounds[size] = [
                writing(outcomes) | {"page, kB": page.stat().st_size / 1000} for _ in range(ROUNDS)
            ]
            if not why_unavailable():
                with start(Path(folder, f"profile-{size}")) as browser:
                    for figures in rounds[size]:
                        figures |= browsing(browser, page)
    print(f"{f'median of {ROUNDS}':26}{SIZES[0]:8}{SIZES[1]:8}   ratio")
    for name in rounds[SIZES[0]][0]:
        small, large = (statistics.median(figures[name] for figures in rounds[size]) for size in SIZES)
        print(f"{name:26}{small:8.0f}{large:8.0f}{large / small:8.1f}")
    if reason := why_unavailable():
        print(f"Not timed: {reason}.")


if __name__ == "__main__":
    main()
