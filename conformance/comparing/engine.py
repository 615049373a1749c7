"""`conformance.compare`"""

import os
from pathlib import Path

import numpy as np

from conformance.comparing.backward import check_passes
from conformance.comparing.later import check_later_steps
from conformance.comparing.pairing import Pairing, pair
from conformance.comparing.setup import blame_unmatched, check_setup, save_found_map
from conformance.comparing.update import check_updates
from conformance.comparing.verdict import STAGES, Report, Verdict, conclude
from conformance.comparing.views import check_precision
from conformance.errors import InputError
from conformance.recording.stored import Recording, open_recording
from conformance.weights.contents import blaming
from conformance.weights.heap import retain_freed_chunks
from conformance.weights.name_map import MapLike, map_label, open_map


@np.errstate(all="ignore")  # what is not finite becomes a finding
def compare(
    reference: str | os.PathLike[str], candidate: str | os.PathLike[str], *, map: MapLike | None = None
) -> Verdict:
    """Does the candidate take the training step that the reference takes? Both are folders made by `record`.

    Names and layouts are paired by their values. `map` is a TOML file or a dict for what those do not decide.
    """
    retain_freed_chunks()
    ours, theirs = open_recording(Path(reference)), open_recording(Path(candidate))
    if ours.folder.samefile(theirs.folder):
        raise InputError(f"{theirs.folder}: the reference and the candidate are one folder")
    given = open_map(map)
    with blaming(map_label(map or theirs.folder)):
        if any(all(given.ignores(name) for name in side.manifest.params) for side in (ours, theirs)):
            raise InputError("it ignores every parameter, which leaves nothing to compare")
        pairing = pair(ours, theirs, given)
    report = Report(notes=list(pairing.notes))
    save_found_map(ours, theirs, pairing, report)
    return judge(ours, theirs, pairing, report)


def judge(reference: Recording, candidate: Recording, pairing: Pairing, report: Report) -> Verdict:
    check_setup(reference, candidate, pairing, report)
    is_alike = not report.has("differs", "setup") and pairing.sources.keys() & reference.manifest.params
    check_precision(reference, candidate, report)
    if not is_alike:
        report.untested.append("every later stage, as the two do not start from the same weights")
        return conclude(report, "plain")
    strength = check_passes(reference, candidate, pairing, report)
    blame_unmatched(report)
    check_updates(reference, candidate, pairing, report)
    if not report.has("differs", *STAGES):  # or a loss that a wrong update blew up would take the blame
        check_later_steps(reference, candidate, pairing, report)
    report.untested.append("other batches, other weights and evaluation mode")
    return conclude(report, strength)
