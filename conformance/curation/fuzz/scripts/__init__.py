"""Writes a case as a script that needs only its framework, and that can go into a bug report."""

import io
from typing import Any

import numpy as np

from conformance.curation.fuzz.scripts import jax_loop, torch_loop
from conformance.curation.fuzz.scripts.numbers import Numbers
from conformance.curation.fuzz.scripts.request import NoScript, Request, Wrong
from conformance.runner.workers.execute import Job

__all__ = ["NoScript", "Wrong", "script"]

_WRITERS = {"torch": torch_loop.write, "jax": jax_loop.write}
_MOST_LITERALS = 300


def script(backend: str, job: Job, wrong: Wrong | None, *, device: str = "cpu") -> dict[str, bytes]:
    """`script.py`, and `inputs.npz` if the numbers are too many for it.

    The script exits with 1 if the tensor is wrong. With no `wrong`, it only runs all steps.
    """
    if backend not in _WRITERS:
        raise NoScript(f"there are scripts for {' and '.join(_WRITERS)}, and none for {backend}")
    state = job.inputs.state
    # The weights alone may show that literals will not do, which saves spelling them out.
    numbers = Numbers(in_file=sum(x.size for x in state.params.values()) > _MOST_LITERALS)
    source = _WRITERS[backend](Request(job, wrong, device, numbers))
    if not numbers.in_file and numbers.count > _MOST_LITERALS:
        numbers = Numbers(in_file=True)
        source = _WRITERS[backend](Request(job, wrong, device, numbers))
    files = {"script.py": source.encode()}
    if numbers.filed:
        arrays: dict[str, Any] = numbers.filed
        np.savez(archive := io.BytesIO(), **arrays)
        files["inputs.npz"] = archive.getvalue()
    return files
