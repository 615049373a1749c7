import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance import convert_weights, snapshot, verify_synced
from conformance.errors import InputError
from conformance.tensors import names, views
from conformance.tensors.tensor import CHUNK, from_array

SAMPLE = (Path(__file__).parent / "samples" / "map-1.toml").read_text("utf-8")


@pytest.fixture
def pair(normal):
    """A source, and the target that the sample map makes of it."""
    source = {f"net.0.{name}.w": normal(rows, 5) for name, rows in {"q": 6, "k": 2, "v": 2}.items()}
    source |= {"mlp": normal(4, 7), "conv": normal(2, 3, 4, 5), "net.偏置": normal(6), "mask": normal(2)}
    return source, {
        "0.qkv.w": np.concatenate([source[f"net.0.{name}.w"] for name in "qkv"]).T,
        "gate": source["mlp"][:, :3],
        "up": source["mlp"][:, 3:],
        "conv": source["conv"].transpose(2, 3, 1, 0).reshape(60, 2),
        "偏置": source["net.偏置"],
    }


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
    ids=["plain", "bom and crlf", "utf-16"],
)
def test_the_sample_map(pair, tmp_path, encode):
    (tmp_path / "my map.TOML").write_bytes(encode(SAMPLE))
    result = verify_synced(*pair, map=tmp_path / "my map.TOML")
    assert {row.tensor: row.state for row in result.rows} == dict.fromkeys(pair[1], "ok") | {
        "mask": "ignored"
    }


@pytest.mark.parametrize("digest", [False, True])
def test_the_order_of_unequal_parts_is_named(pair, map_file, digest):
    source, target = pair
    target["0.qkv.w"] = np.concatenate([source[f"net.0.{name}.w"] for name in "kvq"]).T
    result = verify_synced(source, snapshot(target, digest=digest), map=map_file(SAMPLE))
    assert result.diagnosis == ("parts in the order k, v, q: 0.qkv.w",)


def test_a_fusion_that_lacks_a_part_is_reported(pair, map_file):
    del pair[0]["net.0.k.w"]
    result = verify_synced(*pair, map=map_file(SAMPLE))
    assert result.diagnosis == ("unexpected: 0.qkv.w", "missing: 0.q.w, 0.v.w")
    assert result.notes == ("the map's rule for 'net.*.k.w' matches nothing",)


def test_a_mistyped_rule_gets_a_suggestion(normal, map_file):
    source, rules = {"fc.weight": normal(2)}, map_file("[[tensor]]\nsource = 'fc.wieght'\ntarget = 'w'")
    with pytest.raises(InputError, match=r"in common.*did you mean 'fc\.weight'"):
        verify_synced(source, {"w": normal(2)}, map=rules)
    with pytest.warns(UserWarning, match=r"did you mean 'fc\.weight'"):
        convert_weights(source, rules)


def test_a_tied_name_needs_no_rule_of_its_own(normal, map_file):
    table = normal(3, 4)
    rules = map_file("[[tensor]]\nsource = 'in'\ntarget = 'table'\ntranspose = true")
    assert verify_synced({"in": table, "out": table}, {"table": table.T}, map=rules).ok
    assert not verify_synced({"in": table, "out": table.copy()}, {"table": table.T}, map=rules).ok


def test_ignoring_everything_is_no_pass(normal, map_file):
    with pytest.raises(InputError, match="no tensor name in common"):
        verify_synced({"a": normal(2)}, {"a": normal(2)}, map=map_file("ignore = ['*']"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format = 2\nnovelty = 1", "a map of format 2"),
        ("[[tensors]]\nsource = 'a'", "did you mean 'tensor'"),
        ("[[tensor]]\nsource = 'a'\ntranspos = true", "did you mean 'transpose'"),
        ("[[tensor]]\ntarget = 'a'", "missing required field `source`"),
        ("[[tensor]]\nsource = '*'\ntarget = 'a'", "same number of *"),
        ("[[tensor]]\nsource = 'a'\ntarget = ['x', 'y']", "[3, 4] does not split into [1, 1]"),
        ("[[tensor]]\nsource = 'a'\ntarget = ['x', 'y']\nsizes = [3]", "1 sizes for 2 targets"),
        ("[[tensor]]\nsource = 'a'\ntarget = ['x', 'y']\naxis = 2", "has no axis 2"),
        ("[[tensor]]\nsource = ['a', 'b']\ntarget = 'x'", "do not join along axis 0"),
        ("[[tensor]]\nsource = ['a', 'a']\ntarget = 'x'", "twice"),
        ("[[tensor]]\nsource = 'a'\ntranspose = [0, 0]", "not an order of the axes"),
        ("[[tensor]]\nsource = 'a'\nreshape = [5, -1]", "does not reshape to [5, -1]"),
        ("[[tensor]]\nsource = 'a'\ntarget = 'b'", "makes 'b' from both 'a' and 'b'"),
        ("source = ", "Invalid value"),
    ],
)
def test_bad_maps(text, cause, command, saved, normal, map_file):
    weights = saved("w.safetensors", {"a": normal(3, 4), "b": normal(5)})
    done = command("synced", weights, weights, "--map", map_file(text))
    (line,) = done.stderr.splitlines()
    assert done.exit_code == 2
    assert "map.toml: " in line
    assert cause in line


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_any_run_of_a_view_is_what_numpy_gives(shape, data):
    array = np.arange(math.prod(shape)).reshape(shape)
    axis = data.draw(st.integers(0, array.ndim - 1))
    cut = data.draw(st.integers(0, shape[axis]))
    order = data.draw(st.permutations(range(array.ndim)))
    parts = views.split(from_array(array), axis, [cut, shape[axis] - cut])
    view = views.transpose(views.join(parts[::-1], axis), order)
    expected = np.roll(array, -cut, axis).transpose(order)
    assert view.shape == expected.shape
    for _ in range(2):
        start, stop = sorted(data.draw(st.tuples(*[st.integers(0, array.size)] * 2)))
        assert view.read(start, stop).tolist() == expected.reshape(-1)[start:stop].tolist()


def test_a_transpose_that_was_read_to_its_end_holds_no_memory(normal):
    array = normal(4, CHUNK)
    transposes = [views.transpose(from_array(array)) for _ in range(3)]
    tracemalloc.start()
    counts = [sum(chunk.size for chunk in each.chunks()) for each in transposes]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == [array.size] * 3
    assert held < array.nbytes / 10


@pytest.mark.parametrize("shape", [(9, 9001), (9001, 9), (700, 701)])
def test_a_transpose_larger_than_its_window(shape, normal, monkeypatch):
    monkeypatch.setattr(views, "WINDOW_BYTES", 100_000)
    array = normal(*shape)
    chunks = views.transpose(from_array(array)).chunks(7001)
    assert np.array_equal(np.concatenate(list(chunks)), array.T.reshape(-1))


@pytest.mark.parametrize(
    "rules",
    [
        {"old.*": "new.*"},
        {"old.w": "new.w"},
        {"format": 1, "tensor": [{"source": "old.*", "target": "new.*"}]},
    ],
)
def test_a_map_may_be_a_dict(rules, normal):
    source = {"old.w": normal(3)}
    converted = convert_weights(source, rules)
    assert list(converted) == ["new.w"]
    assert verify_synced(source, converted, map=rules).ok
    assert not verify_synced(source, {"new.w": normal(3)}, map=rules).ok


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (str.upper, "expected the path of a TOML file or a dict"),
        ({"w": 3}, "a dict of renames gives a name for each name"),
        ({"w": None}, "a dict of renames gives a name for each name"),
        ({"*": "w"}, "the same number of"),
        ({"tensor": [{"sauce": "w"}]}, "unknown field `sauce`"),
        ({"format": 2}, "of format 2"),
    ],
)
def test_a_map_that_is_neither(rules, cause, normal):
    with pytest.raises(InputError, match=f"^map: .*{cause}"):
        verify_synced({"w": normal(3)}, {"w": normal(3)}, map=rules)


def test_a_name_meets_only_a_few_of_many_patterns(monkeypatch):
    tried, compiled = [], names.wildcard

    class Counting:
        def __init__(self, pattern):
            self.fullmatch = lambda name: tried.append(name) or compiled(pattern).fullmatch(name)

    monkeypatch.setattr(names, "wildcard", Counting)
    masks = [f"layers.{index}.attention.mask" for index in range(900)]
    patterns = names.Wildcards((f"{x[:-2]}*", f"*{x[3:]}", x)[i % 3] for i, x in enumerate(masks))
    assert [len(list(patterns.matches(name))) for name in [*masks, "layers.900.w"]] == [1] * 900 + [0]
    assert len(tried) < 2 * len(masks)
    assert {x for x, _ in names.Wildcards(["*", "a*", "*b", "a*c", "", "ab"]).matches("ab")} == {
        "*",
        "a*",
        "*b",
        "ab",
    }
