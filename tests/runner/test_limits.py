"""A case, a run or a selection past its limit is refused in one line, in little time and memory."""

import subprocess
import sys

import pytest

from conformance.cases import catalogue
from conformance.cases.select import MOST_BRACKETS, select_names

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space"),
]

CAPPED = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
runpy.run_module("conformance", run_name="__main__")
"""
CASE_FILE = """
from functools import reduce
from conformance.spec import *
FC = Linear("fc", 4, 4)
usual = dict(name="big", model=(FC,), data=Data((2, 4)), loss=MSE(), optimizer=SGD(lr=0.1))
CASES = [Case(**usual | dict({}))]
"""


def assert_refused(folder, *arguments, cause):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *arguments], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr[-2000:]
    assert cause in done.stderr
    assert not (folder / "results").exists()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("model=(Linear('fc', 10**5, 10**5),), data=Data((2, 10**5))", "weights and activations"),
        ("data=Data((10**9, 4))", "weights and activations"),
        ("model=(Attention('a', 4, 1),), data=Data((1, 10**5, 4))", "weights and activations"),
        ("model=(Conv('c', 1, 1, (10**5,)),), data=Data((1, 1, 10**6))", "weights and activations"),
        ("model=(EmbeddingBags((Table('t', 3, 2, longest=10**9),)),)", "weights and activations"),
        ("steps=10**9", "limit of 10,000"),
        ("data=Data((1,) * 70 + (4,))", "71 axes"),
        ("schedule=Cosine(9), start=Start(steps_done=10**8)", "steps done"),
        ("model=(Linear('fc', 4, 4, bias=False),), optimizer=Muon(lr=0.1, ns_steps=10**9)", "iterations"),
        ("model=(FC, *[Tanh()] * 5000)", "1,000 layers"),
        ("model=(FC, reduce(lambda x, _: Residual((x, x)), range(30), Tanh()))", "1,000 layers"),
        ("model=(reduce(lambda x, _: Residual((x,)), range(300), FC),)", "limit of 32"),
    ],
)
def test_a_case_past_a_limit(fields, cause, tmp_path):
    (tmp_path / "ours.py").write_text(CASE_FILE.format(fields))
    assert_refused(tmp_path, "references", "update", "--cases", "ours.py", cause=cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--seeds", "1000000000"], "limit is 250,000"),
        (["-k", "(" * 400 + "sgd" + ")" * 400], "limit of 100"),
    ],
    ids=["seeds", "brackets"],
)
def test_a_run_past_a_limit(options, cause, tmp_path):
    assert_refused(tmp_path, "run", "numpy", *options, cause=cause)


@pytest.mark.parametrize(
    "expression",
    [
        " or ".join(["sgd/mlp"] * 9000),
        " and ".join(["sgd/mlp"] * 9000),
        "not " * 9000 + "sgd/mlp",
        "(" * MOST_BRACKETS + "sgd/mlp" + ")" * MOST_BRACKETS,
    ],
    ids=["or", "and", "not", "brackets"],
)
def test_a_long_selection_simply_works(expression):
    assert select_names(expression, catalogue()) == {"sgd/mlp"}
