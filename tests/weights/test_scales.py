"""Quantised targets that are plain tensors, with their scales beside them, and GGUF's."""

import ml_dtypes
import numpy as np
import pytest

from conformance import snapshot, verify_synced
from conformance.errors import InputError

NO_SYNC = ("no sync: the target is as it was",)
FP8, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16


def per_channel(w, scale_dtype="f", factor=1):
    scale = np.abs(w).max(1, keepdims=True) / 127 * factor
    codes = np.rint(w / scale).clip(-127, 127).astype("i1")
    return {"weight": codes, "weight_scale": scale.astype(scale_dtype)}


def fp8_tensor(w):
    scale = np.abs(w).max() / 448
    return {"weight": (w / scale).astype(FP8), "weight_scale": scale, "input_scale": np.float32(1)}


def fp8_blocks(w):
    """Of 128 × 128, the last of them short."""
    tiles = [[np.abs(w[i : i + 128, j : j + 128]).max() / 448 for j in (0, 128)] for i in (0, 128)]
    scale = np.kron(tiles := np.float32(tiles), np.ones((128, 128), "f"))[: len(w)]
    return {"weight": (w / scale).astype(FP8), "weight_scale_inv": tiles}


def packed_int4(w):
    groups = w.reshape(len(w), -1, 32)
    scale = np.abs(groups).max(2) / 7.5
    codes = (np.rint(groups / scale[..., None]).clip(-8, 7) + 8).astype("u4").reshape(len(w), -1, 8)
    words = (codes << np.arange(0, 32, 4, dtype="u4")).sum(2, dtype="u4").view("i4")
    return {"weight_packed": words, "weight_scale": scale, "weight_shape": np.array(w.shape)}


def packed_fp4(w):
    groups, overall = w.reshape(len(w), -1, 16), 448 * 6 / np.abs(w).max()
    scale = (np.abs(groups).max(2) / 6 * overall).astype(FP8)
    codes = (groups / (scale.astype("f") / overall)[..., None]).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    pairs = codes.view("u1").reshape(len(w), -1, 2)
    return {
        "weight_packed": pairs[..., 0] | pairs[..., 1] << 4,
        "weight_scale": scale,
        "weight_global_scale": overall,
    }


SCHEMES = {
    "int8": per_channel,
    "int8 with its scale rounded afterwards": lambda w: per_channel(w, BF16),
    "fp8": fp8_tensor,
    "fp8 blocks": fp8_blocks,
    "int4": packed_int4,
    "nvfp4": packed_fp4,
}


@pytest.fixture
def weights(normal):
    old = normal(192, 256) / 50
    return old, old + np.sign(normal(192, 256)) * np.float32(1e-5)


def layer(tensors):
    return {f"fc.{name}": np.asarray(x) for name, x in tensors.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scales_by_name(scheme, weights, saved):
    old, new = (saved(f"{i}.safetensors", layer(SCHEMES[scheme](w))) for i, w in enumerate(weights))
    source = {"fc.weight": weights[1]}
    for previous in (old, snapshot(old, digest=True), {"fc.weight": weights[0]}):
        verify_synced(source, new, previous=previous).assert_ok()
        assert verify_synced(source, old, previous=previous).diagnosis == NO_SYNC
    assert not verify_synced(source, old).ok
    assert verify_synced(source, new, previous=new).status == "inconclusive"
    assert [verify_synced(new, x).status for x in (snapshot(new), old)] == ["pass", "fail"]
    with pytest.raises(InputError, match="take a full snapshot"):
        verify_synced(source, snapshot(new, digest=True))


@pytest.mark.parametrize("factor", [0, 0.3, 100, np.nan])
def test_codes_that_fit_a_useless_scale_are_wrong(factor, weights):
    with np.errstate(all="ignore"):
        target = layer(per_channel(weights[0], factor=factor))
    assert verify_synced({"fc.weight": weights[0]}, target).status == "fail"


def test_a_row_that_was_never_loaded_is_wrong(weights):
    target = per_channel(weights[0])
    target["weight"][5], target["weight_scale"][5] = 0, 1
    assert verify_synced({"weight": weights[0]}, target).diagnosis == ("scales too large: weight",)


def test_codes_that_are_cut_off_instead_of_rounded_are_wrong(weights):
    target = per_channel(w := weights[0])
    target["weight"] = (w / target["weight_scale"]).astype("i1")
    assert verify_synced({"weight": w}, target).status == "fail"


def test_a_row_of_zeros_may_have_any_scale(weights):
    weights[0][3] = 0
    with np.errstate(all="ignore"):
        target = per_channel(weights[0])
    for scale in (0, 1):
        target["weight_scale"][3] = scale
        verify_synced({"weight": weights[0]}, target).assert_ok()


def test_unknown_arithmetic_in_sixteen_bits_is_in_doubt(weights):
    target = per_channel(w := weights[0], BF16)
    target["weight"] = np.rint(w / target["weight_scale"].astype("f") * 0.997).astype("i1")
    assert verify_synced({"weight": w}, target).status == "inconclusive"


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_gguf(kind, weights, tmp_path):
    gguf = pytest.importorskip("gguf")
    for path, w in zip(paths := (tmp_path / "old.gguf", tmp_path / "new.gguf"), weights, strict=True):
        writer, code = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
        writer.add_tensor("w", gguf.quantize(w, code), raw_dtype=code)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    statuses = [verify_synced({"w": weights[1]}, path).status for path in paths]
    assert statuses == (["inconclusive"] * 2 if kind == "MXFP4" else ["fail", "pass"])
    assert verify_synced({"w": weights[1][::-1]}, paths[1]).status == "fail"
