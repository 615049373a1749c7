"""`conformance fuzz`."""

import secrets
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, count
from pathlib import Path

import click
from msgspec.structs import replace

from conformance.cli.output import say, status
from conformance.cli.run import device_option, finite, known_bugs_option, timeout_option
from conformance.curation.fuzz.campaign import Campaign
from conformance.curation.fuzz.inquiry import Inquiry
from conformance.report.terminal import in_one_line
from conformance.report.view import Report
from conformance.report.writer import ResultWriter
from conformance.results.case import CaseResult
from conformance.results.run import Fuzzed, RunResults
from conformance.results.text import counted
from conformance.runner.engine import Engine
from conformance.runner.plan import fuzzed_modes


@click.command()
@click.argument("backend")
@device_option
@click.option(
    "--mode", "modes", multiple=True, metavar="NAME", help="Repeatable.  [default: all that share one worker]"
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 1e5, min_open=True),
    default=10,
    callback=finite,
    metavar="M",
    help="For how long to draw.  [default: 10]",
)
@click.option("--seed", type=click.IntRange(0, 10**18), metavar="N", help="[default: a new one]")
@click.option(
    "--out", type=Path, default="fuzzed", show_default=True, metavar="DIR", help="For results and findings."
)
@timeout_option
@known_bugs_option
def fuzz(
    backend: str,
    device: str,
    modes: tuple[str, ...],
    minutes: float,
    seed: int | None,
    out: Path,
    timeout: float,
    known_bugs: Path | None,
) -> None:
    """Judge random training steps on BACKEND, and shrink those that go wrong."""
    seed = secrets.randbelow(10**9) if seed is None else seed
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a CI job's time limit sends it
    with Engine(backend, device, timeout=timeout, known_bugs=known_bugs) as engine:
        for warning in engine.warnings:
            say(f"warning: {warning}", err=True)
        chosen = fuzzed_modes(engine.adapter, device, modes, engine.launch)
        run = replace(
            engine.opened(chosen[0]),
            cases="fuzz",
            asked_for=tuple(dict.fromkeys(modes)),
            unfinished=True,
            campaign=Fuzzed(seed),
        )
        writer, results, stopped = ResultWriter(_new_folder(out, seed), run, []), [], False

        def keep(result: CaseResult) -> None:
            writer.add(result)
            results.append(result)

        campaign = Campaign(
            engine, chosen, seed, 60 * minutes, Inquiry(engine, writer.folder / "findings"), keep
        )
        with closing(writer), status(lambda: f"{_tally(campaign)}; {campaign.doing}"):
            try:
                campaign.run()
            except KeyboardInterrupt:
                stopped = True
            note = "; ".join(filter(None, [run.note, _tally(campaign)]))
            findings = tuple(finding.stored() for finding in campaign.inquiry.findings)
            run = replace(run, note=note, unfinished=stopped, campaign=Fuzzed(seed, findings))
            writer.describe(run)
    report = Report([RunResults(run, results)])
    say("\n".join(_summary(campaign, report)))
    sys.exit(130 if stopped else report.exit_status())


def _new_folder(out: Path, seed: int) -> Path:
    """A seed that is run again, as after a fix, neither replaces the old findings nor mixes with them."""
    names = chain([f"seed-{seed}"], (f"seed-{seed}-{again}" for again in count(2)))
    return next(out / name for name in names if not (out / name).exists())


def _tally(campaign: Campaign) -> str:
    dropped = campaign.dropped.total()
    counts = (
        counted(campaign.draws, "draw"),
        counted(campaign.steps, "judged step"),
        f"{dropped} dropped ({dropped / max(campaign.draws, 1):.1%})",
        counted(len(campaign.inquiry.findings), "finding"),
    )
    return f"seed {campaign.seed}: {', '.join(counts)}"


def _summary(campaign: Campaign, report: Report) -> Iterator[str]:
    (column,) = report.columns
    for finding in sorted(campaign.inquiry.findings, key=lambda finding: -len(finding.drawn)):
        yield finding.text()
    aside = Counter(bug.partition(":")[0] for result in column.results for bug in result.known_bugs)
    refusals = Counter(x.message.partition("\n")[0] for x in column.results if x.status == "unsupported")
    lists = {
        "set aside as known": aside.most_common(),
        "dropped": campaign.dropped.most_common(),
        "unsupported most often": refusals.most_common(3),
    }
    for heading, counts in lists.items():
        if counts:
            yield f"{heading}: " + "; ".join(f"{name} ({times})" for name, times in counts)
    yield in_one_line(column)
    yield _tally(campaign)
