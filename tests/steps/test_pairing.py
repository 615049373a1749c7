"""Names and layouts are found from values, and what those do not decide stays open."""

import cProfile

import numpy as np
import pytest

from conformance import compare, convert_weights, record, verify_synced
from conformance.steps.comparing import neighbours
from conformance.steps.comparing.layouts import Unpaired, clearly_best, discord
from conformance.tensors.tensor import from_array


def normal(seed, *shape):
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def one_step(folder, params, grads):
    with record(folder, params=params, settings={"optimizer": "sgd", "lr": 0.5}) as run:
        run.step(loss=1.0, grads=grads, params={name: w - grads[name] / 2 for name, w in params.items()})
    return folder


def both(ref, port, params, convert):
    grads = {name: normal(seed, *w.shape) for seed, (name, w) in enumerate(params.items(), 100)}
    return one_step(ref, params, grads), one_step(port, convert(params), convert(grads))


def heads(t):
    return {name: x.T.reshape(6, 2, 3) for name, x in zip("qkv", np.split(t["a"], 3), strict=True)}


LAYOUTS = {
    "square transposed": ({"a": (5, 5), "b": (5, 5)}, lambda t: {"x": t["b"].T, "y": t["a"]}),
    "same name, transposed": ({"a": (5, 5)}, lambda t: {"a": t["a"].T}),
    "convolution": ({"a": (4, 4, 3, 3)}, lambda t: {"x": t["a"].transpose(2, 3, 1, 0)}),
    "axes of one": ({"a": (7,)}, lambda t: {"x": t["a"].reshape(1, 7, 1, 1)}),
    "split into heads": ({"a": (18, 6)}, heads),
    "grouped query": ({"a": (12, 5)}, lambda t: {"v": t["a"][10:].T, "q": t["a"][:8].T, "k": t["a"][8:10].T}),
    "joined": (dict.fromkeys("abc", (4, 4)), lambda t: {"x": np.concatenate([t["c"], t["a"], t["b"]]).T}),
    "joined from heads": (
        dict.fromkeys("abc", (6, 2, 3)),
        lambda t: {"x": np.concatenate([t[name].reshape(6, 6).T for name in "abc"])},
    ),
}


@pytest.mark.parametrize("values", ["distinct", "all zero"])
@pytest.mark.parametrize(("shapes", "convert"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_is_found_and_its_map_serves_the_weight_checks(ref, port, shapes, convert, values):
    params = {
        name: normal(i, *shape) if values == "distinct" else np.zeros(shape, np.float32)
        for i, (name, shape) in enumerate(shapes.items())
    }
    compare(*both(ref, port, params, convert)).assert_ok()
    found, after = port / "map.found.toml", "weights-1.safetensors"
    verify_synced(ref / after, port / after, map=found).assert_ok()
    converted = convert_weights(params, found)
    assert converted.keys() == convert(params).keys()
    assert all(np.array_equal(converted[name], x) for name, x in convert(params).items())


def test_a_tie_stays_open_until_the_map_decides_it(ref, port, tmp_path):
    w, g, one = normal(0, 9), normal(1, 9), np.ones(9, np.float32)
    one_step(ref, {"w": w, "a": one, "b": one}, dict.fromkeys("wab", w) | {"w": g})
    one_step(port, {"w": w, "x": one, "y": one}, dict.fromkeys("wxy", w) | {"w": g})
    verdict = compare(ref, port)
    assert (verdict.status, verdict.stage) == ("inconclusive", "setup")
    assert sorted(row.tensor for row in verdict.rows if not row.ok) == ["a", "b", "x", "y"]
    found = (port / "map.found.toml").read_text()
    assert "# open in the candidate: y [9]" in found
    (edited := tmp_path / "map.toml").write_text(f'{found}\n[[tensor]]\nsource = "a"\ntarget = "y"\n')
    assert compare(ref, port, map=edited).ok


def test_a_tensor_on_one_side_only_is_no_pass(ref, port):
    verdict = compare(*both(ref, port, {"a": normal(0, 9), "b": normal(1, 9)}, lambda t: {"x": t["a"]}))
    assert [(row.tensor, row.state) for row in verdict.rows if not row.ok] == [("b", "doubtful")]


def test_a_wrong_map_fails_the_setup_and_is_not_overwritten(ref, port):
    both(ref, port, {"a": normal(0, 3, 3)}, lambda t: {"x": t["a"].T})
    (edited := port / "map.found.toml").write_text(text := '[[tensor]]\nsource = "a"\ntarget = "x"\n')
    verdict = compare(ref, port, map=edited)
    assert (verdict.status, verdict.stage, edited.read_text()) == ("fail", "setup", text)


GRADIENTS = {
    "distinct": lambda i: normal(i, 4, 4),
    "equal": lambda i: normal(0, 4, 4),
    "zero": lambda i: np.zeros((4, 4), np.float32),
}


@pytest.mark.parametrize("kind", GRADIENTS)
def test_the_work_grows_as_the_number_of_equal_tensors(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(neighbours, "_LEAF", 8)

    def calls(count):
        """Without a map, and with the one that was found."""
        start = {f"net.{i}.w": np.full((4, 4), i % 2, np.float32) for i in range(count)}
        grads = {name: GRADIENTS[kind](i) for i, name in enumerate(start)}
        renamed = {name: f"port.{count - i}.k" for i, name in enumerate(start)}
        rounded = {
            renamed[name]: g.T * (1 + 1e-7 * normal(i, 4, 4)) for i, (name, g) in enumerate(grads.items())
        }
        ref = one_step(tmp_path / f"ref{count}", start, grads)
        port = one_step(tmp_path / f"port{count}", {renamed[name]: w for name, w in start.items()}, rounded)
        for map in (None, port / "map.found.toml"):
            with cProfile.Profile() as profile:
                verdict = compare(ref, port, map=map)
            assert verdict.status == ("pass" if kind == "distinct" else "inconclusive")
            yield sum(entry.callcount for entry in profile.getstats())

    for few, many in zip(calls(32), calls(256), strict=True):
        assert many < 1.15 * 8 * few


@pytest.mark.parametrize("shared", [0, 5, 300])  # how much all gradients have in common
def test_the_search_finds_the_partner_that_measuring_all_would(monkeypatch, shared):
    monkeypatch.setattr(neighbours, "_LEAF", 4)

    def item(signal):
        return Unpaired("", False, from_array(np.ones_like(signal)), from_array(signal))

    signals = [normal(i // 2 if i < 8 else i, 3, 3) + shared * normal(99, 3, 3) for i in range(40)]
    pool = [item(x.T.copy() if i % 2 else x.ravel()) for i, x in enumerate(signals)]
    noises = np.geomspace(1e-4, 0.3, len(signals))
    sought = [
        item(x + noise * normal(i + 100, 3, 3))
        for i, (x, noise) in enumerate(zip(signals, noises, strict=True))
    ]
    due = [clearly_best({other: discord(each, other) for other in pool}) for each in sought]
    assert 0 < due.count(None) < len(due)
    assert list(map(neighbours.Neighbours(pool).clearly_nearest, sought)) == due
