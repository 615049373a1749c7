"""`conformance run`."""

import math
import re
import signal
import sys
from contextlib import closing
from pathlib import Path

import click
from msgspec.structs import replace

from conformance.cli.output import cases_option, progress, say, select_option, strict_option
from conformance.cli.report import print_report
from conformance.errors import InputError
from conformance.oracle.expect.cache import user_cache
from conformance.report.view import Report
from conformance.report.writer import ResultWriter
from conformance.results.run import RunResults
from conformance.runner.backends import load_adapter
from conformance.runner.case_files import load_cases
from conformance.runner.components import cases_for
from conformance.runner.engine import DEFAULT_TIMEOUT, Engine
from conformance.runner.plan import Plan, Shard, asked_for, jobs, plan, tasks
from conformance.runner.workers.serve import Crash


def _shard(context: click.Context, option: click.Parameter, text: str) -> Shard:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not (found and 1 <= int(found[1]) <= int(found[2])):
        raise InputError(f"--shard {text}: write I/N with I from 1 to N, as in 2/4")
    return Shard(int(found[1]), int(found[2]))


def _seeds(context: click.Context, option: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    found = re.fullmatch(r"(?:(\d{1,18})-)?(\d{1,18})", text)
    if not (found and 1 <= int(found[1] or 1) <= int(found[2])):
        raise InputError(f"--seeds {text}: write N for seeds 1 to N, or FIRST-LAST, as in 101-150")
    return range(int(found[1] or 1), int(found[2]) + 1)


def finite(context: click.Context, option: click.Parameter, number: float) -> float:
    if math.isnan(number):  # which Click finds within every range
        raise click.BadParameter("nan is not a number.")
    return number


device_option = click.option(
    "--device", default="cpu", show_default=True, help="Any that the framework opens: cuda:1, mps, tpu."
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=DEFAULT_TIMEOUT,
    callback=finite,
    metavar="SECONDS",
    help="Per case.  [default: 300]",
)
known_bugs_option = click.option(
    "--known-bugs", type=Path, metavar="FILE", help="More conventions and known bugs, in TOML."
)


@click.command()
@click.argument("backend")
@device_option
@click.option(
    "--mode", "modes", multiple=True, metavar="NAME", help="Instead of the default mode; repeatable."
)
@click.option("--all", "every_mode", is_flag=True, help="Every mode that the device allows.")
@select_option
@cases_option
@click.option("--shard", default="1/1", callback=_shard, metavar="I/N", help="Only the Ith of N parts.")
@strict_option
@click.option(
    "--out", type=Path, default="results", show_default=True, metavar="DIR", help="Where results go."
)
@click.option(
    "--seeds", callback=_seeds, metavar="[FIRST-]N", help="Run the small cases on fresh seeds, up to N."
)
@timeout_option
@known_bugs_option
def run(
    backend: str,
    device: str,
    modes: tuple[str, ...],
    every_mode: bool,
    expression: str | None,
    file: Path | None,
    shard: Shard,
    strict: bool,
    out: Path,
    seeds: range | None,
    timeout: float,
    known_bugs: Path | None,
) -> None:
    """Run the shared cases on BACKEND: a name, or a .py file with an adapter or a component."""
    among = cases_for(load_adapter(backend), load_cases(file))
    with Engine(
        backend, device, timeout=timeout, known_bugs=known_bugs, cases=among, cache=user_cache()
    ) as engine:
        launch = engine.launch
        cases = among.select(expression)
        whole = plan(engine.adapter, device, cases, modes, every_mode=every_mode, seeds=seeds, launch=launch)
        planned = shard.part(whole)
        if launch:  # torchrun ends every rank when one fails; what has finished must still be written
            signal.signal(signal.SIGTERM, lambda *_: engine.abandon("torchrun ended the launch"))
        if launch and launch.rank:
            sys.exit(_take_part(engine, planned, launch.rank))
        for warning in engine.warnings:
            say(f"warning: {warning}", err=True)
        engine.enlist_judges(len(planned))
        described = engine.describe(whole, asked_for(whole, modes, cases), out, shard)
        writer, results, stopped = ResultWriter(out, described, tasks(whole)), [], False
        try:
            with closing(writer), progress(f"{described.backend} {device}", len(planned)) as (tick, _):
                for result in engine.results(jobs(planned)):
                    writer.add(result)
                    results.append(result)
                    tick()
        except KeyboardInterrupt:
            stopped = True  # what has finished is still worth a report
    print_report(Report([RunResults(described, results)]))
    if writer.earlier_runs():
        say("Earlier results that this run did not redo are kept, and `conformance report` shows them too.")
    # A shard answers for its own part: not for the others, nor for a mode that they may show.
    own = replace(described, shards=1, asked_for=()) if shard.of > 1 else described
    sys.exit(130 if stopped else Report([RunResults(own, results)]).exit_status(strict=strict))


def _take_part(engine: Engine, planned: Plan, rank: int) -> int:
    """Runs the cases as one of torchrun's later ranks. Only rank 0 judges and writes."""
    for job, attempt in engine.attempts(jobs(planned)):
        if isinstance(attempt, Crash) and attempt.fatal:
            say(f"rank {rank}, {job.case.name}, {job.mode}: {attempt.message}", err=True)
            return 1
    return 0
