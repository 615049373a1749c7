"""Reads a result's scores by layer as a plot of them does."""

import msgspec

from conformance.results.check import CheckResult
from conformance.results.finding import LIMIT


def names(result, stage=None):
    return [layer.name for layer in result.layers if stage is None or stage in layer.stages]


def failing(result, stage=None):
    """Also holds the scores to their scale, and to their way through JSON."""
    assert msgspec.json.decode(result.to_json(), type=CheckResult).layers == result.layers
    assert len(set(names(result))) == len(result.layers)
    found = [(layer.name, *each) for layer in result.layers for each in layer.stages.items()]
    assert all(x.score is None or x.ok == (x.score <= LIMIT) for _, _, x in found)
    return [name for name, at, each in found if not each.ok and stage in (None, at)]


def first_wrong(result):
    """The backward pass meets the last layer first."""
    return failing(result, result.stage)[-1 if result.stage == "gradient" else 0]


def scores(result, name):
    return next(layer.stages for layer in result.layers if layer.name == name)
