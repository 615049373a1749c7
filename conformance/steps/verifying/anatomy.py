"""The layers of a user's own model, and the order in which they run."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile

from conformance.frameworks.trial import CannotRun
from conformance.results.finding import Finding
from conformance.steps.by_layer import Anatomy, layer_of
from conformance.steps.verifying.bench import Bench, wrong


def anatomy_of(bench: Bench, rows: list[Finding]) -> Anatomy:
    """`rows` name the buffers. Every rank has to call this, and gets the order of the first."""
    params, is_functional = bench.runner.params, bench.runner.is_functional
    root = _common_module(params) if is_functional else ""  # such as "params"
    layers = {name: layer_of(name, root) for name in params}
    ran: list[str] = []
    # A step is surveyed for this alone only if it failed before that, and in some layer.
    if bench.is_surveyed or any(row.tensor in params for row in wrong(rows)):
        with suppress(CannotRun):
            ran = [layers.get(name, name) for name in bench.eager.survey.ran if name]
    buffers = (row.tensor for row in rows if row.stage == "buffers" and row.tensor not in params)
    if is_functional:
        tails = {layer.removeprefix(f"{root}."): layer for layer in layers.values()}
        layers |= {name: layer for name in buffers if (layer := _namesake(name, tails))}
    else:
        layers |= {name: layer_of(name) for name in buffers}
    return Anatomy({name: [layer] for name, layer in layers.items()}, bench.runner.gathered(ran)[0])


def _common_module(names: Iterable[str]) -> str:
    levels = map(set, zip(*(name.split(".")[:-1] for name in names), strict=False))
    return ".".join(level.pop() for level in takewhile(lambda level: len(level) == 1, levels))


def _namesake(name: str, tails: dict[str, str]) -> str:
    """Statistics and moments lie in trees of their own, which have the shape of the parameters'."""
    path = name.split(".")
    ends = (".".join(path[start:stop]) for start in range(len(path)) for stop in (None, -1))
    return next((tails[each] for each in ends if each in tails), "")
