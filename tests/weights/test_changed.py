import json

import ml_dtypes
import numpy as np
import pytest

from conformance import snapshot, verify_changed
from conformance.errors import InputError
from conformance.tensors.tensor import CHUNK

FLOATS = [
    np.float16,
    np.float32,
    np.float64,
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]


def states(result):
    return {row.tensor: row.state for row in result.rows}


@pytest.fixture(params=[False, True], ids=["copy", "digest"])
def take(request):
    return lambda weights: snapshot(weights, digest=request.param)


def test_every_state(normal, take):
    before = {
        name: normal(3, 5)
        for name in ["changed", "unchanged", "non-finite", "all zero", "missing", "reshaped"]
    }
    after = {
        "changed": before["changed"] + 1,
        "unchanged": before["unchanged"],
        "non-finite": np.full((3, 5), np.nan, np.float32),
        "all zero": np.zeros((3, 5), np.float32),
        "reshaped": before["reshaped"][:1],  # it would broadcast
        "new": normal(2),
    }
    result = verify_changed(take(before), after)
    assert states(result) == {name: name for name in before | after}
    assert [row.tensor for row in result.rows if row.ok] == ["changed"]


def test_one_changed_tensor_in_six_is_not_training(normal, take):
    before = {f"w{i}": normal(4) for i in range(6)}
    result = verify_changed(take(before), before | {"w0": normal(4)})
    assert not result
    assert result.diagnosis == ("did not train: w1, w2, w3 and 2 more",)
    with pytest.raises(AssertionError, match="w5: unchanged"):
        result.assert_ok()


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_step_of_one_element_counts(dtype, take):
    before = np.ones(2 * CHUNK + 3, dtype)
    after = before.copy()
    after.view(f"u{after.itemsize}")[-1:] += 1
    assert verify_changed(take({"w": before}), {"w": after}).ok
    assert not verify_changed(take({"w": before}), {"w": before.copy()}).ok


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64, np.int8, np.uint8, np.bool_])
def test_figures_match_float64(dtype, normal):
    before = np.abs(9 * normal(CHUNK + 77)).round().astype(dtype)
    after = np.where(normal(before.size) > 1, np.abs(9 * normal(before.size)).round().astype(dtype), before)
    change = np.abs(after.astype(np.complex128) - before.astype(np.complex128))
    (row,) = verify_changed({"w": before}, {"w": after}).rows
    assert row.share == np.mean(change > 0) > 0
    assert row.largest == change.max()
    assert row.mean == pytest.approx(change.mean(), rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_fails_on_either_side(dtype, value, take):
    good, bad = {"w": np.array([1, 2], dtype)}, {"w": np.array([3, value], dtype)}
    for before, after in [(good, bad), (bad, good), (bad, bad)]:
        assert states(verify_changed(take(before), after)) == {"w": "non-finite"}


def test_a_difference_that_overflows_is_still_finite():
    huge = np.float32([3e38])
    (row,) = verify_changed({"w": -huge}, {"w": huge}).rows
    assert (row.state, row.largest) == ("changed", 2 * float(huge[0]))


def test_a_mask_may_hold_infinity_but_a_statistic_may_not_become_it(normal, take):
    before = {"w": normal(3), "mask": np.float32([0, -np.inf]), "bn.running_var": normal(2)}
    after = before | {"w": normal(3)}
    assert verify_changed(take(before), after, buffers=["mask"]).ok
    result = verify_changed(take(before), after | {"bn.running_var": np.float32([1, np.inf])}, buffers="mask")
    assert result.diagnosis == ("non-finite: bn.running_var",)


def test_a_counter_alone_is_not_training(normal):
    before = {"w": normal(3), "bn.num_batches_tracked": np.array(1)}
    result = verify_changed(before, before | {"bn.num_batches_tracked": np.array(2)})
    assert result.diagnosis == ("no training: only buffers changed",)
    assert [row.group for row in result.rows] == ["trainable", "buffer"]
    assert verify_changed({"n": np.array(1)}, {"n": np.array(2)}).status == "inconclusive"


def test_frozen_tensors_must_hold_still(normal, take):
    before = {"body.w": normal(3), "body.b": np.zeros(3), "body.running_mean": normal(3), "head.w": normal(3)}
    after = before | {"head.w": normal(3)}
    assert verify_changed(take(before), after, frozen=["body.*"]).ok
    drifted = after | {"body.running_mean": normal(3)}
    assert verify_changed(take(before), drifted, frozen="body.*").diagnosis == (
        "frozen, but moved: body.running_mean",
    )
    assert verify_changed(take(before), drifted, frozen="body.*", buffers="*.running_*").ok


def test_a_glob_that_matches_nothing_is_a_typo(normal):
    with pytest.raises(InputError, match=r"did you mean 'body\.w'"):
        verify_changed({"body.w": normal(2)}, {"body.w": normal(2)}, frozen=["bodi.*"])


def test_a_cast_is_not_training(normal):
    before = {"w": normal(99)}
    after = {"w": before["w"].astype(ml_dtypes.bfloat16)}
    assert (
        states(verify_changed(before, after)) == states(verify_changed(after, before)) == {"w": "unchanged"}
    )
    with pytest.raises(InputError, match="a digest cannot be cast"):
        verify_changed(snapshot(before, digest=True), after)


@pytest.mark.parametrize(
    "dtypes", [(ml_dtypes.bfloat16, np.float16), (ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn)]
)
def test_nor_is_a_cast_to_more_digits_and_less_range(dtypes, take):
    before = np.float32([1, 1.3e-6, 1e-4]).astype(dtypes[0])
    after = before.astype(np.float32).astype(dtypes[1])
    assert states(verify_changed({"w": before}, take({"w": after}))) == {"w": "unchanged"}
    assert verify_changed({"w": before}, {"w": after + after}).ok


def test_nor_are_the_two_roundings_of_pytorch_from_float64():
    before = np.array([1 + 2**-11 + 2**-40])
    after = before.astype(np.float32).astype(np.float16)
    assert after != before.astype(np.float16)
    assert states(verify_changed({"w": before}, {"w": after})) == {"w": "unchanged"}


def test_empty_tensors_are_no_evidence(normal, take):
    empty = {"e": np.zeros((0, 3), np.float32)}
    assert verify_changed(take(empty), empty).status == "inconclusive"
    assert verify_changed(take(empty | {"scalar": normal()}), empty | {"scalar": normal()}).ok


@pytest.mark.parametrize(
    "name", ["module.a.w", "_orig_mod.module.a.w", "_fsdp_wrapped_module.a._checkpoint_wrapped_module.w"]
)
def test_wrappers_come_off(name, normal):
    assert states(verify_changed({"a.w": normal(2)}, {name: normal(2)})) == {"a.w": "changed"}


def test_names_that_only_look_wrapped_are_kept(normal):
    names = ["module.w", "w", "submodule.v", "a.module"]
    before, after = ({name: normal(2) for name in names} for _ in range(2))
    assert list(states(verify_changed(before, after))) == names


def test_nothing_in_common_is_an_error(normal):
    with pytest.raises(InputError, match="before has 'a'; after has 'b'"):
        verify_changed({"a": normal(2)}, {"b": normal(2)})
    with pytest.raises(InputError, match="after: holds no tensors"):
        verify_changed({"a": normal(2)}, {})


def test_command(command, saved, normal):
    arrays = {"层.权重": normal(3), "frozen é": normal(3)}
    before, after = saved("a b.safetensors", arrays), saved("c.SAFETENSORS", arrays | {"层.权重": normal(3)})
    failed = command("changed", before, after)
    assert (failed.exit_code, "frozen é: unchanged" in failed.stdout) == (1, True)
    passed = command("changed", before, after, "--frozen", "frozen*", "--json")
    report = json.loads(passed.stdout)
    assert (passed.exit_code, report["format"], report["status"]) == (0, 1, "pass")
    assert {row["tensor"]: row["share"] for row in report["rows"]} == {"层.权重": 1, "frozen é": 0}
    assert command("changed", before, after, "--buffers", "*").exit_code == 3
