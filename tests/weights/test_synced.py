import json

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

from conformance import snapshot, verify_synced
from conformance.cli import main
from conformance.errors import InputError
from conformance.tensors.digests import BLOCK
from conformance.weights.threads import in_threads

BF16 = ml_dtypes.bfloat16


def bf16(arrays):
    return {name: array.astype(BF16) for name, array in arrays.items()}


def verdicts(result):
    return {row.tensor: (row.state, row.cause) for row in result.rows if not row.ok}


@pytest.fixture(params=[False, True], ids=["copy", "digest"])
def take(request):
    return lambda weights: snapshot(weights, digest=request.param)


@pytest.fixture
def old(normal):
    return {"square": 0.02 * normal(600, 600), "a": 0.02 * normal(90, 200), "b": 0.02 * normal(90, 200)}


@pytest.fixture
def new(old, normal):
    return {name: array + np.float32(1e-6) * np.sign(normal(*array.shape)) for name, array in old.items()}


def truncated(array):
    return (array.view(np.uint32) >> 16).astype(np.uint16).view(BF16)


MISTAKES = {
    "truncating cast": truncated,
    "cast through fp16": lambda array: array.astype(np.float16).astype(BF16),
    "transposed": lambda array: array.T.astype(BF16),
    "parts in the order 1, 3, 2 along axis 0": lambda array: array[np.r_[:200, 400:600, 200:400]].astype(
        BF16
    ),
    "parts in the order 2, 1 along axis 1": lambda array: np.roll(array, 300, 1).astype(BF16),
    "all zero": lambda array: np.zeros_like(array, BF16),
    "": lambda array: (2 * array).astype(BF16),
}


def test_a_right_sync_passes(old, new, take):
    assert verify_synced(new, take(bf16(new))).ok
    result = verify_synced(new, take(bf16(new)), previous=take(bf16(old)))
    assert [row.state for row in result.rows] == ["ok"] * 3


@pytest.mark.parametrize("cause", MISTAKES)
@pytest.mark.parametrize("last_sync", ["unknown", "right", "as wrong"])
def test_causes_are_named(cause, last_sync, old, new, take):
    previous = {"right": bf16(old), "as wrong": bf16(old) | {"square": MISTAKES[cause](old["square"])}}.get(
        last_sync
    )
    target = bf16(new) | {"square": MISTAKES[cause](new["square"])}
    result = verify_synced(new, take(target), previous=previous and take(previous))
    never_touched = (cause, last_sync) == ("all zero", "as wrong")
    assert verdicts(result) == {"square": ("stale", "") if never_touched else ("wrong", cause)}


def test_layouts_of_a_matrix_that_is_not_square(new):
    a = new["a"]
    for cause, target in {
        "transposed": a.T,
        "transposed, then reshaped": a.T.reshape(a.shape),
        "reshaped instead of transposed": a.reshape(a.shape[::-1]),
        "": a[:1],
    }.items():
        assert verdicts(verify_synced({"a": a}, {"a": target})) == {"a": ("wrong", cause)}


def test_swapped_tensors(old, new, take):
    target = bf16(new | {"a": new["b"], "b": new["a"]})
    result = verify_synced(new, take(target), previous=take(bf16(old)))
    assert verdicts(result) == {"a": ("wrong", "swapped with b"), "b": ("wrong", "swapped with a")}


@pytest.mark.parametrize("copied", [2 * BLOCK, 2 * BLOCK + 30_000])
def test_partly_stale(copied, old, new, take):
    target = bf16(new)
    target["square"].reshape(-1)[copied:] = bf16(old)["square"].reshape(-1)[copied:]
    result = verify_synced(new, take(target), previous=take(bf16(old)))
    assert verdicts(result) == {"square": ("partly stale", "")}


def test_no_sync(old, new, take):
    assert np.allclose(
        new["a"], bf16(old)["a"].astype(np.float32), rtol=1.6e-2, atol=1e-5
    )  # bf16's tolerance
    assert verify_synced(new, take(bf16(old))).status == "fail"
    result = verify_synced(new, take(bf16(old)), previous=take(bf16(old)))
    assert result.diagnosis == ("no sync: the target is as it was",)


def test_a_stale_shard_is_named_from_either_side(old, new, sharded):
    def shards(arrays):
        return {"square": arrays["square"]}, {"a": arrays["a"], "b": arrays["b"]}

    target = bf16(old | {"square": new["square"]})
    for sides in [(new, sharded("target", *shards(target))), (sharded("source", *shards(new)), target)]:
        result = verify_synced(*sides, previous=bf16(old))
        assert result.diagnosis == ("stale shard: model-00002-of-00002.safetensors",)
        assert "[model-00002-of-00002.safetensors] 2 stale" in result.summary()


def test_no_evidence(command, saved):
    source = saved("source.safetensors", {"w": np.float32([1 + 1e-6])})
    target = saved("target.safetensors", {"w": np.ones(1, BF16)})
    done = command("synced", source, target, "--previous", target, "--json")
    assert (done.exit_code, json.loads(done.stdout)["rows"][0]["state"]) == (3, "no evidence")
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        verify_synced(source, target, previous=target).assert_ok()
    assert command("synced", source, target).exit_code == 0


def test_equal_means_the_same_bits():
    assert not verify_synced({"w": np.float32([0.0])}, {"w": np.float32([-0.0])}).ok


def test_nan_and_overflow_fail_but_a_copied_mask_passes(take):
    def state(value):
        source = np.float32([1, value])
        with np.errstate(over="ignore"):
            return verify_synced({"w": source}, take({"w": source.astype(np.float16)})).rows[0].state

    assert [state(np.nan), state(1e6), state(-np.inf)] == ["non-finite", "non-finite", "ok"]


def test_small_weights_do_not_match_integer_zeros(old):
    result = verify_synced({"a": old["a"]}, {"a": old["a"].astype(np.int8)})
    assert "int8 cannot hold float32" in result.summary()
    assert result.status == "fail"


def test_integers_booleans_and_odd_shapes(normal, take):
    source = {"n": np.array(7), "flags": np.array([True, False]), "empty": normal(0, 2), "标量": normal()}
    target = source | {"n": np.array(7, np.int32), "标量": source["标量"].astype(BF16)}
    assert [row.state for row in verify_synced(source, take(target)).rows] == [
        "ok",
        "ok",
        "no evidence",
        "ok",
    ]
    wrong = target | {"n": np.array(8), "flags": ~source["flags"], "标量": -target["标量"]}
    assert list(verdicts(verify_synced(source, take(wrong)))) == ["n", "flags", "标量"]


def test_unmatched_tensors_are_findings(normal, take):
    w, zeros = normal(3), np.zeros(3)
    result = verify_synced(
        {"w": w, "b": zeros, "c": zeros.copy()}, take({"w": w, "b": zeros, "d": zeros.copy()})
    )
    assert verdicts(result) == {"c": ("missing", ""), "d": ("unexpected", "")}


def test_tied_names_may_be_absent_from_one_side(normal, saved, take):
    table = normal(9, 4)
    tied, single = {"in": table, "out": table}, {"in": table.copy()}
    assert verify_synced(take(tied), single).ok
    assert verify_synced(single, take(tied)).ok
    assert verify_synced(take(tied), single, previous={"in": -table}).ok
    # In a file nothing says that they were tied, but the usual names with equal values do.
    copies = {"wte.weight": table, "lm_head.weight": table}
    assert verify_synced({"wte.weight": table}, saved("a.safetensors", copies)).ok
    broken = saved("b.safetensors", copies | {"lm_head.weight": normal(9, 4)})
    assert verdicts(verify_synced({"wte.weight": table}, broken)) == {"lm_head.weight": ("unexpected", "")}
    assert verdicts(verify_synced(copies, broken)) == {"lm_head.weight": ("wrong", "")}


def test_previous_must_be_the_old_target(old, new):
    with pytest.raises(InputError, match=r"the target has bfloat16 .* previous has float32"):
        verify_synced(new, bf16(new), previous=old)
    target = bf16(new)
    assert "previous is the target's own memory" in verify_synced(new, target, previous=target).summary()


def test_a_digest_of_the_source_serves_only_without_a_cast(new):
    assert verify_synced(snapshot(new, digest=True), new).ok
    with pytest.raises(InputError, match="take digests of the target"):
        verify_synced(snapshot(new, digest=True), bf16(new))


@pytest.mark.parametrize("source", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_casts_of_pytorch_pass(source, target, torch):
    scales = torch.logspace(-45, 1, 200_000, dtype=torch.float64)
    values = torch.cat([torch.randn(200_000, dtype=torch.float64) * scale for scale in (1, scales)])
    weights = values.to(getattr(torch, source))
    verify_synced({"w": weights}, {"w": weights.to(getattr(torch, target), copy=True)}).assert_ok()


def test_rounding_to_bf16_agrees_with_ml_dtypes_at_every_tie():
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values = (upper + np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    values = values[np.abs(values) < 3e38]
    assert verify_synced({"w": values}, {"w": values.astype(BF16)}).ok


def test_a_real_target_cannot_hold_a_complex_source():
    (row,) = verify_synced({"w": np.complex64([1 + 2j])}, {"w": np.float32([1])}).rows
    assert (row.state, row.message) == ("wrong", "float32 cannot hold an imaginary part")


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_control_characters_in_a_name_do_not_reach_the_terminal(options, tmp_path):
    name = "w\x1b[2J\x9b2J\nPASS"
    for file, value in (("source.npz", 1.0), ("target.npz", 2.0)):
        np.savez(tmp_path / file, **{name: np.full(3, value)})
    files = tmp_path / "source.npz", tmp_path / "target.npz"
    printed = CliRunner().invoke(main, ["weights", "synced", *map(str, files), *options]).stdout
    for text in (printed, verify_synced(*files).summary()):
        assert "2J" in text
        assert "\nPASS" not in text
        assert text.replace("\n", "").isprintable()
    if options:
        assert json.loads(printed)["rows"][0]["tensor"] == name


def test_a_source_that_is_the_target_is_no_evidence(old, new, saved, tmp_path):
    path, taken = saved("a/model.safetensors", new), snapshot(new)
    (tmp_path / "link").symlink_to(path.parent)
    (tmp_path / "hard.safetensors").hardlink_to(path)
    views = {name: array[...] for name, array in new.items()}
    paths = [path, path.parent, tmp_path / "link", tmp_path / "hard.safetensors"]
    for sides in [(new, new), (new, views), (taken, taken), *((path, other) for other in paths)]:
        for previous in (None, old):
            result = verify_synced(*sides, previous=previous)
            assert result.status == "inconclusive"
            assert "the same file or the same memory" in result.diagnosis[0]
    assert verify_synced(new, new | {"a": new["a"].copy()}).ok


def test_a_module_is_no_evidence_against_its_own_memory(torch):
    model = torch.nn.Linear(2, 2)
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for target in (model, model.state_dict(), model.named_parameters(), torch.nn.DataParallel(model), arrays):
        assert verify_synced(model, target).status == "inconclusive"


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int64(70000), "i1"),
        (np.uint8(200), "i1"),
        (np.int8(-1), "u8"),
        (np.int64(2), "?"),
        (np.int32(257), BF16),
    ],
)
def test_an_integer_must_survive_its_cast(value, dtype, take):
    source = np.array([1, value], value.dtype)
    assert verdicts(verify_synced({"n": source}, take({"n": source.astype(dtype)}))) == {"n": ("wrong", "")}
    assert verify_synced({"n": source[:1]}, take({"n": source[:1].astype(dtype)})).ok


def test_a_cast_to_e4m3_saturates():
    source = {"w": np.float32([1, 500, -1e9])}
    assert verify_synced(source, {"w": np.float32([1, 448, -448]).astype(ml_dtypes.float8_e4m3fn)}).ok
    assert not verify_synced(source, {"w": np.float32([1, 416, -448]).astype(ml_dtypes.float8_e4m3fn)}).ok


def test_no_tie_is_guessed_where_the_source_knows_better(normal, saved, take):
    table = normal(9, 4)
    untied = {"wte.weight": table, "lm_head.weight": table.copy()}
    headless = saved("a.safetensors", {"wte.weight": table})
    for source in (untied, snapshot(untied)):
        assert verdicts(verify_synced(source, headless)) == {"lm_head.weight": ("missing", "")}
    assert verify_synced(headless, take(saved("b.safetensors", untied))).ok


@pytest.fixture
def rotary(torch):
    def build(table):
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        model.register_buffer("table", table, persistent=False)
        return model

    return build


def test_a_wrong_non_persistent_buffer_fails(rotary, torch, take):
    table = 1e4 ** -torch.linspace(0, 1, 64)
    for wrong in (table * torch.nan, table[:9] * torch.nan, table * 0, table**1.1, (table**1.1).bfloat16()):
        assert list(verdicts(verify_synced(rotary(table), take(rotary(wrong))))) == ["table"]
    assert verify_synced(rotary(table), rotary(table.to("meta"))).status == "fail"
    assert verify_synced(rotary(table), rotary(table * 0), map={"ignore": ["table"]}).ok
    nested = torch.nn.Sequential(rotary(table * 0))
    assert list(verdicts(verify_synced(rotary(table), nested, map={"*": "0.*"}))) == ["0.table"]


def test_harmless_non_persistent_buffers_pass(rotary, torch, take, tmp_path):
    table = 1e6 ** -torch.linspace(0, 1, 512)
    masks = [
        torch.tensor([0, torch.finfo(dtype).min], dtype=dtype) for dtype in (torch.float32, torch.float16)
    ]
    pairs = [(table, table[:9]), (table, table.bfloat16()), (table.half(), table.bfloat16()), masks]
    for one, other in [*pairs, *map(reversed, pairs), (table * 0, table), (table, None)]:
        verify_synced(rotary(one), rotary(other)).assert_ok()
    verify_synced(rotary(table.bfloat16()), take(rotary(table))).assert_ok()
    torch.save(rotary(table).state_dict(), tmp_path / "w.pt")
    assert verify_synced(rotary(table), tmp_path / "w.pt").ok
    assert verify_synced(tmp_path / "w.pt", rotary(table)).ok


@pytest.mark.parametrize("pattern", [0x3F808000, 0x3F818000, 0x3F808001, 0x00008000, 0x7F7F8000, 0x7FFFFFFF])
def test_of_all_bf16_numbers_near_a_tie_only_the_cast_passes(pattern):
    """Of the last two, one rounds to infinity, and one is a NaN that would carry over into -0."""
    source = np.full(1024, pattern, np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        due = source.astype(ml_dtypes.bfloat16)
    for code in range((pattern >> 16) - 1, (pattern >> 16) + 3):
        target = np.full(1024, code % 2**16, np.uint16).view(ml_dtypes.bfloat16)
        is_right = target.tobytes() == due.tobytes() and pattern < 0x7F7F8000
        assert verify_synced({"w": source}, {"w": target}).ok == is_right


def test_tensors_that_threads_compare_keep_their_rows_and_their_errors(saved, normal):
    tensors = {f"w{index}": normal(400, 400) for index in range(6)} | {"bias": normal(3)}
    target = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
    target["w4"][-1, -1] += 1
    result = verify_synced(tensors, saved("target.safetensors", target))
    assert [(row.tensor, row.message) for row in result.rows if not row.ok] == [
        ("w4", "1 of 160,000 elements differ")
    ]
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda x: 1 / x, [3, 2, 0, 1], lambda _: True)
