"""What `verify_step` has to say of a step."""

import re

import pytest
from layer_scores import failing

import conformance


def assert_right(arguments):
    result = conformance.verify_step(**arguments)
    assert result.status == "pass", result.summary()
    assert not failing(result)
    return result


def assert_wrong(arguments, cause):
    result = conformance.verify_step(**arguments)
    assert result.status == "fail", result.summary()
    assert re.search(cause, "\n".join(result.diagnosis)), result.summary()
    assert failing(result, "forward")[:1] in ([], [result.layer])
    return result


def assert_undecided(arguments, advice):
    result = conformance.verify_step(**arguments)
    assert result.status == "inconclusive", result.summary()
    assert re.search(advice, "\n".join(result.advice)), result.summary()
    return result


def declared_as_noted(result):
    """The names in the failure's own suggestion."""
    return re.findall(r'"([^"]+)"', re.search(r"deliberate=\[.*?\"\]", "\n".join(result.notes))[0])


def each_of(table, full=()):
    """The rows named in `full` are left to the exhaustive run."""
    rows = [
        pytest.param(row, id=name, marks=[pytest.mark.full] * (name in full)) for name, row in table.items()
    ]
    return pytest.mark.parametrize("row", rows)
