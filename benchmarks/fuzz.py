"""How many steps a campaign judges in a second, and its time over that of PyTorch's bare steps.

python benchmarks/fuzz.py [SECONDS]
"""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does
os.environ.setdefault("OMP_NUM_THREADS", "1")

from conformance.curation.fuzz.campaign import Campaign
from conformance.curation.fuzz.inquiry import Inquiry
from conformance.runner.engine import Engine
from conformance.runner.workers.execute import execute


class Noting(Engine):
    def verdict(self, job, *arguments, **options):
        result = super().verdict(job, *arguments, **options)
        JUDGED.extend([job] * bool(result.stages))
        return result


JUDGED = []

with Noting("torch") as engine, tempfile.TemporaryDirectory() as folder:
    seconds = float(sys.argv[1]) if sys.argv[1:] else 60
    campaign = Campaign(engine, ["eager"], 1, seconds, Inquiry(engine, Path(folder)), keep=lambda _: None)
    start = time.perf_counter()
    campaign.run()
    whole = time.perf_counter() - start

execute(engine.adapter, JUDGED[0], "cpu")  # imports the framework
start = time.perf_counter()
for job in JUDGED:
    with suppress(Exception):  # a declared error, after the steps that were judged
        execute(engine.adapter, job, "cpu")
bare = time.perf_counter() - start
print(f"{campaign.draws} draws and {campaign.steps} judged steps in {whole:.0f} s, with the worker's start")
print(
    f"{campaign.steps / whole:.1f} judged steps a second; {whole / bare:.1f} times as long as the bare steps"
)
