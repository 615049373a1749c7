"""Faults of a load that lost values alone do not name: shared memory, and a load that does nothing."""

from conformance.results.text import some
from conformance.weights.resume.histories import History, is_overwritten
from conformance.weights.resume.run_state import RANDOM, RunState

Causes = dict[str, list[str]]  # each diagnosis, with the names that it is about


def shared_memory(original: History, resumed: History, again: History | None) -> Causes:
    """`again` is another load of the checkpoint, after the resumed run has trained."""
    live = [
        name
        for name in _unexpected(original, resumed)
        if resumed.at_checkpoint[name] == original.last.get(name)
        and not is_overwritten(name, original, resumed)
    ]
    if live:
        return {
            f"the checkpoint shares memory with the live run, which goes on changing it: {some(live)}": live
        }
    if again and (names := _unexpected(resumed, again)):
        return {
            f"loaded state shares memory with the checkpoint, and training changes it: {some(names)}": names
        }
    return {}


def _unexpected(writer: History, reader: History) -> list[str]:
    """What the writer's steps changed, and the reader's load then gave otherwise than it had been."""
    return [
        name
        for name, value in reader.at_checkpoint.items()
        if (was := writer.at_checkpoint.get(name)) not in (None, writer.last.get(name))
        and value not in (was, reader.built.get(name))
        and (value.source is None or not value.shown)  # a number of Python's cannot be shared
        and value.part != RANDOM
    ]


def skipped(resumed: History, reloaded: History) -> Causes:
    """A new run may have the first weights by its seed. A run that has trained gets them only by a load."""
    names = list(trained_weights(resumed))
    if names and all(reloaded.at_checkpoint.get(name) == resumed.last.get(name) for name in names):
        return {f"the load is skipped, and leaves the weights as it finds them: {some(names)}": names}
    return {}


def trained_weights(history: History) -> RunState:
    """As they were at the checkpoint."""
    return {
        name: value
        for name, value in history.at_checkpoint.items()
        if value.part == "parameters" and value.can_train and value != history.last.get(name)
    }
