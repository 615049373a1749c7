"""Does the save leave the run alone? The truth is a run that never saved."""

from conformance.results.text import some
from conformance.weights.resume.histories import (
    History,
    is_overwritten,
    nearly_overwritten,
    records_of_saves,
    steers_training,
)
from conformance.weights.resume.run_state import RANDOM, RunState, ValueFingerprint

DISTURBS = "the save disturbs the run"


def are_twins(first: History, second: History) -> bool:
    """Whether both came to the checkpoint with the same arrays, as they do if builds and steps repeat."""
    ours, theirs = first.before_save, second.before_save
    return all(ours.get(name) == theirs.get(name) for name, value in ours.items() if _is_trained(name, value))


def departures(truth: History, saving: History) -> RunState:
    """What the later steps left otherwise than in the truth. A Python value counts if the save set it."""
    records = records_of_saves(saving)
    return {
        name: value
        for name, value in _later(truth, saving).items()
        if (_is_trained(name, value) or name in saving.altered)
        and name not in records
        and not _is_unused(name, value, truth)
        and truth.of(name)[1:] != saving.of(name)[1:]
        and (truth.last.get(name) != saving.last.get(name) or name not in saving.altered)
    }


def lasting(saving: History, resumed: History) -> list[str]:
    """Where there is no truth: what the save changed, unless the resume shows that a step replaces it."""
    records = records_of_saves(saving) | nearly_overwritten(saving.altered, saving, resumed)
    return [
        name
        for name, value in saving.altered.items()
        if (_is_trained(name, value) or steers_training(name, value))
        and not (name in records or _is_unused(name, value, saving) or is_overwritten(name, saving, resumed))
    ]


def what_it_does(saving: History, names: list[str]) -> str:
    """Of the names that differ, those that the save changed are the cause."""
    altered = [name for name in saving.altered if name in names] or list(saving.altered)
    if not altered:
        return "it changes nothing that can be seen; look for an iterator, a gradient, a tie or a cache"
    parts: dict[str, list[str]] = {}
    for name in altered:
        parts.setdefault(_deed(name, saving), []).append(name)
    return "it " + "; it ".join(f"{deed}: {some(each)}" for deed, each in parts.items())


def _deed(name: str, saving: History) -> str:
    before, value = saving.before_save.get(name), saving.altered[name]
    if value.part == RANDOM:
        return "draws from a generator that the steps use, or seeds it"
    if name.rpartition(".")[2] == "training" and value.fingerprint is False:
        return "leaves the model in eval()"
    if before and before.dtype and value.dtype and before.dtype != value.dtype:
        return f"casts {before.dtype} to {value.dtype}"
    return f"changes {value.part}"


def _later(*histories: History) -> RunState:
    return {
        name: value for each in histories for state in each.later.values() for name, value in state.items()
    }


def _is_trained(name: str, value: ValueFingerprint) -> bool:
    """As against Python's numbers and strings, which may be timings."""
    return value.source is None or name == "output"


def _is_unused(name: str, value: ValueFingerprint, history: History) -> bool:
    return value.part == RANDOM and (not history.moves(name) or name in history.drawn_in_vain)
