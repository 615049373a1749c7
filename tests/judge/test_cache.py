import numpy as np
import pytest
from harness import correct_run, judged, with_step

from conformance.faults import FAULTS
from conformance.faults.fault import Fault, planted
from conformance.oracle.backward import after_backward
from conformance.oracle.expect import cache as cache_module
from conformance.oracle.expect import ensemble
from conformance.oracle.expect.cache import Cache


def bits(judgement):
    return [
        (c.at, c.expected.tobytes(), np.broadcast_to(c.spread, c.expected.shape).tobytes())
        for c in judgement.comparisons
    ]


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.mark.parametrize("name", ["adamw/mlp", "scaler/adamw/mlp", "model/resnet"])
def test_a_warm_cache_gives_the_same_bits_without_the_ensemble(name, cache, monkeypatch):
    run = correct_run(name)
    computed = bits(judged(*run))
    assert bits(judged(*run, cache=cache)) == computed
    monkeypatch.delattr(ensemble, "Noise")
    assert bits(judged(*run, cache=cache)) == computed


def test_a_warm_cache_hides_no_fault(cache):
    case, inputs, record = correct_run("adamw/mlp")
    assert not judged(case, inputs, record, cache=cache).failures
    doubled = {name: 2 * g for name, g in record[0].steps[1].result.grads.items()}
    wrong = with_step(record, 2, result={"grads": doubled})
    assert judged(case, inputs, wrong, cache=cache).failures == judged(case, inputs, wrong).failures != []

    with planted([FAULTS["weights-not-written"]], case):
        assert judged(case, inputs, record, cache=cache).failures
    assert not judged(case, inputs, record, cache=cache).failures


def test_faults_without_names_are_not_taken_for_each_other(cache):
    case, inputs, record = correct_run("adamw/mlp")

    def failures(factor):
        scaled = {after_backward: lambda grads: {name: g * factor for name, g in grads.items()}}
        with planted([Fault(formulas=scaled)], case):
            return judged(case, inputs, record, cache=cache).failures

    assert [bool(failures(factor)) for factor in (1, 2, 1)] == [False, True, False]


def test_other_source_finds_nothing_in_it(cache, monkeypatch):
    run = correct_run("adamw/mlp")
    judged(*run, cache=cache)
    before = len(list(cache.folder.iterdir()))
    monkeypatch.setattr(cache_module, "source_digest", lambda: b"edited")
    judged(*run, cache=cache)
    assert len(list(cache.folder.iterdir())) == 2 * before


@pytest.mark.parametrize("harm", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-1] + bytes([x[-1] ^ 64])])
def test_damaged_entries_are_computed_again(cache, harm):
    run = correct_run("adamw/mlp")
    computed = bits(judged(*run, cache=cache))
    for path in cache.folder.iterdir():
        path.write_bytes(harm(path.read_bytes()))
    assert bits(judged(*run, cache=cache)) == computed


def test_a_cache_that_cannot_be_written_changes_nothing(cache):
    cache.folder.touch()
    assert not judged(*correct_run("adamw/mlp"), cache=cache).failures
    cache.prune()


def test_it_is_pruned_to_its_limit(cache, monkeypatch):
    judged(*correct_run("adamw/mlp"), cache=cache)

    def size():
        return sum(path.stat().st_size for path in cache.folder.iterdir())

    monkeypatch.setattr(cache_module, "_MOST_BYTES", limit := size() // 2)
    cache.prune()
    assert 0 < size() <= limit
