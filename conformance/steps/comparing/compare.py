"""`conformance.compare`"""

import os
from pathlib import Path

import numpy as np

from conformance.errors import InputError, blaming
from conformance.results.check import CheckResult
from conformance.results.finding import STAGES
from conformance.steps.by_layer import with_layers
from conformance.steps.comparing.backward import check_forward_backward
from conformance.steps.comparing.later import check_later_steps
from conformance.steps.comparing.layers import anatomy_of
from conformance.steps.comparing.pairing import Pairing, pair
from conformance.steps.comparing.setup import blame_unmatched, check_setup, save_found_map
from conformance.steps.comparing.update import check_updates
from conformance.steps.comparing.views import check_precision
from conformance.steps.draft import Draft, conclude
from conformance.steps.recording.stored import Recording, open_recording
from conformance.tensors.name_map import MapLike, map_label, open_map
from conformance.tensors.tensor import retain_freed_chunks


@np.errstate(all="ignore")  # what is not finite becomes a finding
def compare(
    reference: str | os.PathLike[str], candidate: str | os.PathLike[str], *, map: MapLike | None = None
) -> CheckResult:
    """Does the candidate take the training step that the reference takes?

    Args:
        reference: A folder made by `record`, of the side that you trust.
        candidate: Another, of the side to check. The names and layouts that were paired are written
            there, as `map.found.toml`.
        map: A TOML file or a dict of rules, for the names and layouts that the values do not decide.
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
    draft = Draft(notes=list(pairing.notes))
    save_found_map(ours, theirs, pairing, draft)
    return run_stages(ours, theirs, pairing, draft)


def run_stages(reference: Recording, candidate: Recording, pairing: Pairing, draft: Draft) -> CheckResult:
    check_setup(reference, candidate, pairing, draft)
    is_alike = not draft.has("differs", "setup") and pairing.sources.keys() & reference.manifest.params
    check_precision(reference, candidate, draft)
    if not is_alike:
        draft.untested.append("every later stage, as the two do not start from the same weights")
        return conclude(draft, "compare", "plain")
    strength = check_forward_backward(reference, candidate, pairing, draft)
    blame_unmatched(draft)
    check_updates(reference, candidate, pairing, draft)
    if not draft.has("differs", *STAGES):  # or a loss that a wrong update blew up would take the blame
        check_later_steps(reference, candidate, pairing, draft)
    draft.untested.append("other batches, other weights and evaluation mode")
    return with_layers(conclude(draft, "compare", strength), draft, anatomy_of(reference, candidate, pairing))
