"""Reads from a step's graph what kind of step it is, what its loss weighs, and what its layers put out."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from conformance.frameworks.jax.formats import arithmetic_unit
from conformance.frameworks.jax.gradients import UNCHANGED
from conformance.frameworks.jax.graph import Node, Source, ancestors, origin_of
from conformance.frameworks.jax.operations import length, on_one_device
from conformance.frameworks.jax.replay import replay
from conformance.frameworks.jax.taken import Taken
from conformance.frameworks.trial import Survey, Tap, Weighing
from conformance.spec.precision import SINGLE
from conformance.tensors.tensor import Array

_LAYERS = ("dot_general", "conv_general_dilated")
_ROUTING = ("top_k", "argmax", "sort")


def survey_of(taken: Taken) -> Survey:
    computed = [node for node in ancestors(taken.results) if node.is_real and node.dtype.itemsize > 1]
    held = (node for node in taken.forward if node.is_real and node.op not in UNCHANGED)
    survey = Survey(
        unit=max(map(arithmetic_unit, computed)),
        peak=sum(math.prod(node.shape) for node in held),
        is_random=any(Source.RANDOM in node.sources for node in taken.forward),
        has_routing=any(node.op in _ROUTING for node in taken.forward),
        ran=dict.fromkeys(_as_used(taken)),
    )
    if len(taken.losses) == 1:
        _weigh(taken, survey)
    return survey


def _as_used(taken: Taken) -> Iterator[str]:
    """The parameters as they meet the batch. A cast or a penalty takes them in the order of their names."""
    names = {each.param: name for name, each in taken.gradients.items()}
    seen: set[Node] = set()
    for node in (each for each in taken.forward if Source.DATA in each.sources):
        seen.add(node)
        new = [each for each in ancestors(node.inputs, seen.__contains__) if each not in seen]
        seen.update(new)
        yield from (names[each] for each in new if each in names)


def passes_of(taken: Taken) -> int:
    return sum(_lanes(taken, node) for loss in taken.losses for node in loss.weights)


def _lanes(taken: Taken, loss: Node) -> int:
    """A device counts as a micro-batch, also where one pass is taken over all. So does a row of a vmap."""
    return max(node.devices for node in _own(taken, loss)) * loss.size


def _pieces(node: Node, values: Array, rows: int) -> Array:
    """By device, and by the rows of a vmap around the gradient if its first axis has them."""
    lead = len(node.mesh) + (rows > 1 and node.shape[len(node.mesh) :][:1] == (rows,))
    return values.reshape(-1, *values.shape[lead:])


def _own(taken: Taken, loss: Node) -> list[Node]:
    """What only this pass computes."""
    numbers = (node.number for each in taken.losses for node in each.weights)
    earlier = max((number for number in numbers if number < loss.number), default=-1)
    return [x for x in ancestors([loss], lambda node: node.number <= earlier) if x.number > earlier]


def _logits(node: Node) -> Node | None:
    """Of the log of a sum of exponentials, over the last axis."""
    for op in ("log", "reduce_sum", "exp", "sub"):
        if node.op != op:
            return None
        if op == "reduce_sum" and node.params["axes"] != (len(node.shape) - len(node.mesh),):
            return None
        node = node.inputs[0] if op == "sub" else origin_of(node.inputs[0], UNCHANGED | {"abs"})
    return node


def _terms(taken: Taken, loss: Node) -> list[Node]:
    """The logs of a pass's softmaxes, and the arrays that it sums into its loss."""
    own = _own(taken, loss)
    scalars = set(ancestors([loss], lambda node: node.size > loss.size))
    sums = [x.inputs[0] for x in own if x.op == "reduce_sum" and x in scalars and x.size == loss.size]
    return [x for x in own if _logits(x)] + [
        x for x in sums if x.size > loss.size and Source.STATE in x.sources
    ]


def _weigh(taken: Taken, survey: Survey) -> None:
    """A term's weight is the derivative of the loss by it, and a label the logit that the loss raises."""
    (loss,), passes = taken.losses, 0
    terms = {each: _terms(taken, each) for each in loss.weights}
    every = [term for own in terms.values() for term in own]
    probed = list(dict.fromkeys([*every, *filter(None, map(_logits, every))]))

    def total(additions: list[Any]) -> Any:
        added = dict(zip(probed, additions, strict=True))

        def add(node: Node, value: Any, _: object) -> Any:
            return value + added[node] if node in added else value

        return loss.of(replay(loss.weights, wide=True, hook=add))

    with on_one_device(wide=True):
        found = jax.grad(total)([np.zeros(each.shape) for each in probed])
    slopes = dict(zip(probed, map(np.asarray, found), strict=True))
    for each, own in terms.items():
        has_labels = any(map(_logits, own))
        for term in own:
            if logits := _logits(term):
                is_counted = slopes[term].reshape(logits.shape[:-1]) != 0
                survey.labels.append(np.where(is_counted, slopes[logits].argmin(-1), -1))
            elif has_labels and any(map(_logits, ancestors([term], lambda x: x.op in _LAYERS))):
                continue  # the mean of a cross-entropy, which is weighed already
            for device, weights in enumerate(_pieces(term, slopes[term], each.size)):
                counts = weights.size, int(np.count_nonzero(weights))
                survey.weighings.append(Weighing(passes + device, bool(logits), *counts, _even(weights)))
        passes += _lanes(taken, each)


def _even(weights: Array) -> float | None:
    """The one value that they have where they are not zero."""
    values = weights[weights != 0]
    return float(values.mean()) if values.size and np.ptp(values) <= SINGLE * abs(values.mean()) else None


def tapped(taken: Taken) -> dict[Node, str | None]:
    """The products with a parameter, by its module. The logits have none."""
    modules = {each.param: name.rpartition(".")[0] or name for name, each in taken.gradients.items()}
    found: dict[Node, str | None] = {}
    for node in taken.forward:
        sources = (origin_of(each, UNCHANGED | {"take"}) for each in node.inputs if node.op in _LAYERS)
        if module := next((modules[each] for each in sources if each in modules), None):
            found[node] = module
        elif logits := _logits(node):
            found[logits] = None
    return {node: name for node, name in found.items() if len(node.shape) > len(node.mesh) + 1 and node.size}


def taps_of(taken: Taken, places: Mapping[Node, str | None], values: Mapping[Node, Array]) -> Iterator[Tap]:
    rows = max(node.size for loss in taken.losses for node in loss.weights)
    for at, (node, module) in enumerate(places.items()):
        output = values[node].real.astype(np.float64)
        folded = output @ np.random.default_rng(0).standard_normal(output.shape[-1])
        # Only the first layer's input is known to be the batch. A later one may follow a mix of rows.
        given = None if at else math.hypot(*(length(values[each]) for each in node.inputs))
        for each in _pieces(node, folded, rows):
            yield Tap(module, given, np.atleast_1d(each), [])
