"""`conformance run`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance.cli.output import progress, select_option, strict_option

if TYPE_CHECKING:
    from conformance.runner.engine import Engine
    from conformance.runner.plan import Plan


@click.command()
@click.argument("backend")
@click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
@click.option(
    "--mode", "modes", multiple=True, metavar="NAME", help="Instead of the default mode; repeatable."
)
@click.option("--all", "every_mode", is_flag=True, help="Every mode that the device allows.")
@select_option
@strict_option
@click.option(
    "--out", type=Path, default="results", show_default=True, metavar="DIR", help="Where results go."
)
@click.option(
    "--seeds", type=click.IntRange(min=1), metavar="N", help="Run the small cases on N fresh seeds."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=300,
    metavar="SECONDS",
    help="Per case.  [default: 300]",
)
@click.option("--known-bugs", type=Path, metavar="FILE", help="More conventions and known bugs, in TOML.")
def run(
    backend: str,
    device: str,
    modes: tuple[str, ...],
    every_mode: bool,
    expression: str | None,
    strict: bool,
    out: Path,
    seeds: int | None,
    timeout: float,
    known_bugs: Path | None,
) -> None:
    """Run the shared cases on BACKEND: a name, or an adapter's .py file."""
    from rich.console import Console

    from conformance.report import overall_status
    from conformance.report.folders import ResultWriter
    from conformance.report.result import Outcome
    from conformance.report.terminal import print_report
    from conformance.runner.engine import Engine
    from conformance.runner.plan import jobs, plan

    with Engine(backend, device, timeout=timeout, known_bugs=known_bugs) as engine:
        launch = engine.launch
        planned = plan(
            engine.adapter, device, expression, modes, every_mode=every_mode, seeds=seeds or 0, launch=launch
        )
        if launch:  # torchrun ends every rank when one fails; what has finished must still be written
            signal.signal(signal.SIGTERM, lambda *_: engine.abandon("torchrun ended the launch"))
        if launch and launch.rank:
            sys.exit(_take_part(engine, planned, launch.rank))
        outcome = Outcome(engine.describe(planned[0][1], len(planned)), [])
        writer = ResultWriter(out, outcome.run)
        stopped = False
        try:
            with progress(f"{outcome.run.backend} {device}", len(planned)) as tick:
                for result in engine.results(jobs(planned)):
                    writer.add(result)
                    outcome.results.append(result)
                    tick()
        except KeyboardInterrupt:
            stopped = True  # what has finished is still worth a report
    print_report([outcome], Console())
    sys.exit(130 if stopped else overall_status([outcome], strict=strict))


def _take_part(engine: "Engine", planned: "Plan", rank: int) -> int:
    """Runs the cases as one of torchrun's later ranks. Only rank 0 judges and writes."""
    from conformance.runner.plan import jobs
    from conformance.runner.serve import Crash

    for job, attempt in engine.attempts(jobs(planned)):
        if isinstance(attempt, Crash) and attempt.fatal:
            click.echo(f"rank {rank}, {job.case.name}, {job.mode}: {attempt.message}", err=True)
            return 1
    return 0
