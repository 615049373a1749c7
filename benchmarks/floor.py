"""The least that a run could cost: one process that takes every step, and judges and stores nothing.

python benchmarks/floor.py torch
"""

import contextlib
import os
import sys

os.environ.setdefault("OMP_NUM_THREADS", "1")  # as in a worker; more threads would only raise the floor

from conformance.adapter import Unsupported
from conformance.cases import catalogue
from conformance.runner.backends import load_adapter
from conformance.runner.plan import jobs, plan
from conformance.runner.workers.execute import execute

adapter = load_adapter(sys.argv[1])
os.environ.update(adapter.modes[0].environment)
adapter.open_device("cpu")
for job in jobs(plan(adapter, "cpu", [case for case in catalogue().values() if case.kernel == "any"])):
    with contextlib.suppress(Unsupported):
        execute(adapter, job, "cpu")
os._exit(0)  # a worker skips the framework's shutdown too
