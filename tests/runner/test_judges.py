"""A long run's verdicts come from other processes, and are those that the runner would give."""

import json
import pickle

import msgspec
import pytest
import unruly_adapter

from conformance.cases import catalogue
from conformance.oracle.expect.cache import Cache
from conformance.runner import engine as engines
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs
from conformance.runner.workers import judges
from conformance.runner.workers.group import WorkerGroup
from conformance.runner.workers.replay import Replayed

pytestmark = pytest.mark.slow
UNRULY = unruly_adapter.__file__
NAMES = [name for name in catalogue() if name.startswith("sgd/")][:12]
PLAN = [(catalogue()[name], "eager") for name in NAMES] + [(catalogue()["adamw/mlp"], "slow")]


@pytest.fixture
def enlisted(monkeypatch, tmp_path):
    monkeypatch.setattr(engines, "judges_for", lambda jobs: 2)
    monkeypatch.setattr(judges, "_BEHIND", 1)

    def engine():
        started = Engine(UNRULY, cache=Cache(tmp_path))
        started.enlist_judges(len(PLAN))
        return started

    return engine


def test_a_short_run_starts_no_judge():
    assert judges.judges_for(len(catalogue()) // 4) == 0


def test_a_pickled_case_keeps_its_digest():
    for case in catalogue().values():
        assert msgspec.json.encode(pickle.loads(pickle.dumps(case))) == msgspec.json.encode(case)


def test_results_and_cache_entries_are_the_same_with_judges(enlisted, monkeypatch, tmp_path):
    tricks = {1: "abort", 3: "junk", 4: "raise", 6: "wrong loss", 7: "refuse", 11: "exit"}
    monkeypatch.setenv("UNRULY", json.dumps({NAMES[place]: trick for place, trick in tricks.items()}))
    with enlisted() as engine:
        monkeypatch.setattr(engine, "verdict", lambda *_: pytest.fail("the runner had to judge"))
        shared = list(engine.results(jobs(PLAN)))
    with Engine(UNRULY, cache=Cache(tmp_path)) as alone:
        own = list(alone.results(jobs(PLAN)))

    def without_stacks(results):
        return [msgspec.structs.replace(each, message=each.message.partition("\n")[0]) for each in results]

    assert without_stacks(shared) == without_stacks(own)
    assert {each.status for each in shared} == {"pass", "error", "fail", "unsupported"}
    assert "Check failed: it holds" in shared[1].message
    assert (engine.cache.has_grown, alone.cache.has_grown) == (True, False)


def test_the_runner_stands_in_for_a_judge_that_dies(enlisted):
    with enlisted() as engine:
        engine._judges._started[0]._process.kill()
        assert [each.status for each in engine.results(jobs(PLAN))] == ["pass"] * len(PLAN)


def test_a_replay_does_not_take_the_reply_of_a_job_that_was_sent_ahead(enlisted, monkeypatch):
    monkeypatch.setattr(WorkerGroup, "replies_within", lambda *_: False)

    def replay(workers, request):
        workers.send((request.job, []))
        return Replayed(workers.receive(), [])

    monkeypatch.setattr(WorkerGroup, "replay", replay)
    monkeypatch.setenv("UNRULY", json.dumps({NAMES[0]: "wrong loss"}))
    with enlisted() as engine:
        engine.versions["torch"] = "2.13.0"
        assert [each.status for each in engine.results(jobs(PLAN[:4]))] == ["fail", "pass", "pass", "pass"]
