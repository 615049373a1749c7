"""Syncs into what serves a model: fused, merged or quantised. The steps are as small as those of RL."""

import copy
import pickle
import re

import pytest

from conformance import SyncHistory, snapshot, verify_changed, verify_synced
from conformance.errors import InputError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
ao = pytest.importorskip("torchao.quantization")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DTYPES = [torch.float32, torch.bfloat16]
NO_SYNC = ("no sync: the target is as it was",)
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}


def built(kind, dtype=torch.float32, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def train(model, rate=1e-5, steps=1, decay=0.0):
    optimizer = torch.optim.AdamW(
        [x for x in model.parameters() if x.requires_grad], rate, weight_decay=decay
    )
    for _ in range(steps):
        optimizer.zero_grad()
        model(input_ids=(ids := torch.randint(1, 64, (4, 16))), labels=ids).loss.backward()
        optimizer.step()
    return model


def failing(result):
    return {row.tensor: row.cause or row.state for row in result.rows if not row.ok}


# Fused and split


def test_mixtral_against_what_it_saves(tmp_path):
    model = built("mixtral", num_local_experts=4)
    model.save_pretrained(old := tmp_path / "old")
    before = snapshot(model)
    train(model).save_pretrained(new := tmp_path / "new")
    for source in (model, model.state_dict(), snapshot(model)):
        verify_synced(source, new, previous=old).assert_ok()
        verify_synced(new, source, previous=before).assert_ok()
        verify_changed(old, source).assert_ok()
        assert verify_synced(source, old, previous=old).diagnosis == NO_SYNC

    (state := copy.deepcopy(model.state_dict()))["model.layers.0.mlp.experts.gate_up_proj"][2, -1, 0] += 1
    assert failing(verify_synced(state, new)) == {
        "model.layers.0.block_sparse_moe.experts.2.w3.weight": "wrong"
    }


def fused(state, order="qkv"):
    """As vLLM holds a Llama."""
    state = dict(state)
    for whole, parts in {"qkv": order, "gate_up": ("gate", "up")}.items():
        for name in [name for name in state if f".{parts[0]}_proj." in name]:
            tensors = [state.pop(name.replace(f".{parts[0]}_proj", f".{x}_proj")) for x in parts]
            state[name.replace(f".{parts[0]}_proj", f".{whole}_proj")] = torch.cat(tensors)
    return state


def test_attention_and_gates_pair_with_no_map():
    state = train(built("qwen2")).state_dict()
    verify_synced(state, fused(state)).assert_ok()
    verify_synced(fused(state), snapshot(state, digest=True)).assert_ok()
    causes = set(failing(verify_synced(state, fused(state, "qvk"))).values())
    assert causes == {"parts in the order q_proj, v_proj, k_proj"}
    del state["model.layers.0.self_attn.k_proj.weight"]
    assert "unexpected" in failing(verify_synced(state, fused(built("qwen2").state_dict()))).values()


def test_a_dead_part_shows_whichever_side_is_fused():
    old = built("llama").state_dict()
    new = {name: x + ("k_proj" not in name) for name, x in old.items()}
    for sides in ((old, fused(new)), (fused(old), new), (snapshot(old, digest=True), fused(new))):
        assert list(failing(verify_changed(*sides))) == ["model.layers.0.self_attn.k_proj.weight"]


def test_experts_that_are_stacked_the_other_way():
    parts = {f"mlp.experts.{i}.{x}_proj.weight": torch.randn(6, 4) for i in range(3) for x in ("gate", "up")}
    whole = {"mlp.experts.gate_up_proj": torch.cat(list(parts.values())).view(3, 12, 4).mT.contiguous()}
    verify_synced(parts, whole).assert_ok()
    verify_synced(whole, parts).assert_ok()
    assert not verify_synced(parts, {name: x.flip(0) for name, x in whole.items()}).ok


@pytest.mark.parametrize(("decay", "status"), [(0.0, "fail"), (0.1, "inconclusive")])
def test_a_dead_expert_shows(decay, status):
    model = built("mixtral", num_local_experts=4)
    before = snapshot(model)
    healthy = verify_changed(before, train(copy.deepcopy(model), 1e-3, decay=decay))
    assert healthy.ok
    assert sum(bool(re.search(r"\[\d]$", row.tensor)) for row in healthy.rows) == 2 * 4
    for tensor in model.model.layers[0].mlp.experts.parameters():
        tensor.register_hook(lambda grad: grad.index_fill(0, torch.tensor(2), 0))
    result = verify_changed(before, train(model, 1e-3, decay=decay))
    assert result.status == status
    assert re.findall(r"(\w+)\[(\d)]", result.diagnosis[0]) == [("gate_up_proj", "2"), ("down_proj", "2")]


def test_experts_under_the_names_of_jetmoe_and_dbrx():
    before = {"mlp.input_linear.weight": torch.randn(3, 4, 4), "ffn.experts.mlp.w1": torch.randn(12, 4)}
    after = {name: torch.cat([x[:-1] + 1, x[-1:]]) for name, x in before.items()}
    result = verify_changed(before, after)
    assert result.diagnosis == ("did not train: mlp.input_linear.weight[2]",)
    assert result.untested == ("each expert of ffn.experts.mlp.w1, as nothing says where one ends",)


def test_digests_tell_experts_apart_if_they_are_whole_blocks():
    for width, status in ((256, "fail"), (100, "pass")):
        before = snapshot(experts := {"experts.w": torch.randn(3, 256, width)}, digest=True)
        experts["experts.w"][:2] += 1
        result = verify_changed(before, experts)
        assert (result.status, bool(result.untested)) == (status, status == "pass")


# LoRA


ADAPTERS = {
    "plain": ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "lora_alpha": 12}),
    "everything": (
        "qwen2",
        {"target_modules": ["embed_tokens", "k_proj"], "use_rslora": True, "modules_to_save": ["lm_head"]},
    ),
    "bias": ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True, "rank_pattern": {"q_proj": 3}}),
    "dora": ("llama", {"target_modules": ["o_proj", "down_proj"], "use_dora": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "transposed dora": ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True}),
}


def adapted(name="plain", dtype=torch.float32, **options):
    kind, settings = ADAPTERS[name]
    return train(peft.get_peft_model(built(kind, dtype), peft.LoraConfig(**settings), **options), 1e-3, 3)


def merged(model, **options):
    return copy.deepcopy(model).merge_and_unload(**options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_lora_trainer_against_the_merged_model(name, dtype):
    old = merged(model := adapted(name, dtype))
    train(model)
    for target in (merged(model), merged(model, safe_merge=True), merged(model).half()):
        verify_synced(model, target).assert_ok()
    verify_synced(pickle.loads(pickle.dumps(snapshot(model))), merged(model), previous=old).assert_ok()
    assert verify_synced(model, old, previous=old).diagnosis == NO_SYNC
    assert verify_synced(model, old).status == "fail"


def test_adapters_in_sixteen_bits():
    old = merged(model := adapted(dtype=torch.bfloat16, autocast_adapter_dtype=False))
    verify_synced(train(model), merged(model), previous=old).assert_ok()
    assert verify_synced(model, old).status == "fail"
    model.add_adapter("wide", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "wide"])
    assert {x.dtype for x in model.parameters() if x.requires_grad} == set(DTYPES)
    verify_synced(model, merged(model)).assert_ok()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_trainer_that_merges_sends_and_unmerges(dtype):
    model, sent = adapted(dtype=dtype), []
    for _ in range(3):
        train(model).merge_adapter()
        sent.append(fused(copy.deepcopy(model).unload().state_dict()))
        verify_synced(model, sent[-1]).assert_ok()
        model.unmerge_adapter()
        assert [verify_synced(model, each).ok for each in sent] == [*[False] * len(sent[1:]), True]


def test_merges_that_go_wrong():
    model = adapted()
    assert len(failing(verify_synced(model, built("llama")))) == 3
    (other := copy.deepcopy(model)).base_model.model.model.layers[0].mlp.up_proj.scaling["default"] *= 1.001
    assert failing(verify_synced(model, merged(other))) == {"model.layers.0.mlp.up_proj.weight": "wrong"}
    with pytest.raises(InputError, match="its scale or kind is not known"):
        verify_synced(model.state_dict(), merged(model))


def test_a_merged_model_that_its_library_renames_on_disk(tmp_path):
    model = peft.get_peft_model(built("gpt_neox"), peft.LoraConfig(target_modules=["dense"]))
    merged(train(model)).save_pretrained(tmp_path)
    assert [verify_synced(model, tmp_path).ok, verify_synced(train(model), tmp_path).ok] == [True, False]


def test_two_peft_models_need_one_scale():
    other = copy.deepcopy(model := adapted())
    other.base_model.model.model.layers[0].mlp.up_proj.scaling["default"] *= 2
    assert set(failing(verify_synced(model, other)).values()) == {"another LoRA scale"}


def test_only_the_active_adapter_is_merged():
    first = merged(model := adapted())
    model.add_adapter("second", peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    verify_synced(model, first).assert_ok()
    model.base_model.set_adapter(["default", "second"])
    verify_synced(model, merged(model)).assert_ok()
    assert set(failing(verify_synced(model, first))) == {"model.layers.0.self_attn.k_proj.weight"}


# Quantised


def microscaled(make):
    def convert(model):
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(make(layer.weight.detach()), requires_grad=False)

    return convert


def mx(dtype):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return microscaled(lambda weight: MXTensor.to_mx(weight, dtype))


def nvfp4():
    from torchao.prototype.mx_formats.inference_workflow import NVFP4WeightOnlyConfig

    return NVFP4WeightOnlyConfig()


def fp8_blocks():
    return microscaled(lambda weight: ao.Float8Tensor.from_hp(weight, granularity=ao.PerBlock([32, 32])))


QUANTISERS = {
    "int8": ao.Int8WeightOnlyConfig,
    "int8 per tensor": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()),
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4 with zeros": lambda: ao.IntxWeightOnlyConfig(
        torch.int4, ao.PerGroup(16), ao.MappingType.ASYMMETRIC
    ),
    "int2": lambda: ao.IntxWeightOnlyConfig(torch.int2, ao.PerGroup(32)),
    "fp8": ao.Float8WeightOnlyConfig,
    "fp8 blocks": fp8_blocks,
    "mxfp8": lambda: mx(torch.float8_e4m3fn),
    "mxfp4": lambda: mx(torch.float4_e2m1fn_x2),
    "nvfp4": nvfp4,
}


def quantised(model, kind="int8", dtype=None):
    target, how = copy.deepcopy(model).to(dtype), QUANTISERS[kind]()
    how(target) if callable(how) else ao.quantize_(target, how)
    return target


@pytest.mark.parametrize(("own", "served"), [(DTYPES[0], DTYPES[0]), DTYPES, (DTYPES[1], DTYPES[1])], ids=str)
@pytest.mark.parametrize("kind", QUANTISERS)
def test_a_quantised_target(kind, own, served, tmp_path):
    before = snapshot(model := built("llama", own))
    old, new = quantised(model, kind, served), quantised(train(model, 1e-4), kind, served)
    torch.save(new.state_dict(), tmp_path / "new.pt")
    snapshot(new).save(tmp_path / "new.safetensors")
    for target in (new, tmp_path / "new.pt", tmp_path / "new.safetensors"):
        verify_synced(model, target, previous=snapshot(old, digest=True)).assert_ok()
    for previous in (old, before):
        assert verify_synced(model, old, previous=previous, select="*_proj.*").diagnosis == NO_SYNC
    assert verify_synced(model, old, select="*_proj.*").status == "fail"


@pytest.mark.parametrize("part", ["qdata", "scale"])
def test_half_of_a_quantised_tensor_is_left_behind(part):
    old, new = quantised(model := built("llama")), quantised(train(model, 1e-4))
    getattr(new.lm_head.weight, part).copy_(getattr(old.lm_head.weight, part))
    cause = {"qdata": "stale codes", "scale": "stale scales"}[part]
    assert failing(verify_synced(model, new, previous=old)) == {"lm_head.weight": cause}


def test_what_transformers_saves_of_a_quantised_model(tmp_path):
    (model := built("llama", tie_word_embeddings=True)).save_pretrained(plain := tmp_path / "plain")
    config = transformers.TorchAoConfig(ao.Int8WeightOnlyConfig())
    served = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    served.save_pretrained(folder := tmp_path / "int8")
    for source, target in ((model, folder), (served, folder), (plain, quantised(model))):
        verify_synced(source, target).assert_ok()
    assert verify_synced(train(model), folder, previous=folder).diagnosis == NO_SYNC


def test_an_unknown_grid_is_in_doubt():
    target = {"w": ao.to_nf4(weight := torch.randn(64, 64), 64, 16)}
    assert [verify_synced({"w": x}, target).status for x in (weight, weight.T)] == ["inconclusive", "fail"]


def test_one_wrong_code_shows():
    target = quantised(model := built("llama", torch.bfloat16))
    codes = target.lm_head.weight.qdata.view(-1)
    codes[codes.abs().argmin()] += 2
    (row,) = (row for row in verify_synced(model, target).rows if not row.ok)
    assert row.message == "1 of 4,096 elements are no rounding of the source"


def test_adapters_merged_and_then_quantised():
    old = quantised(merged(model := adapted(dtype=torch.bfloat16)), "fp8")
    verify_synced(train(model, 1e-4), quantised(merged(model), "fp8"), previous=old).assert_ok()
    assert verify_synced(model, old, previous=old).diagnosis == NO_SYNC


@pytest.mark.parametrize("kind", ["quantised", "merged"])
def test_a_rounded_target_that_always_lags(kind):
    model = adapted() if kind == "merged" else built("llama")
    serve = merged if kind == "merged" else quantised
    history = SyncHistory(serve(model))
    for _ in range(3):
        target = serve(model)
        assert history.verify_synced(train(model, 1e-4), target).diagnosis == (
            "the target is one version behind",
        )
    history.verify_synced(model, serve(model)).assert_ok()


@pytest.mark.full
@pytest.mark.parametrize(("own", "served"), [(DTYPES[0], DTYPES[0]), DTYPES, (DTYPES[1], DTYPES[1])], ids=str)
@pytest.mark.parametrize("kind", QUANTISERS)
def test_one_small_step_of_a_pretrained_model(kind, own, served):
    """The verdict on the old target has to be what the quantiser itself shows: stale if any code differs."""
    whole = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased", dtype=own)
    old = quantised(model := whole.transformer.layer[2].attention, kind, served)
    torch.manual_seed(0)
    hidden = whole(torch.randint(1000, 9000, (4, 32))).last_hidden_state
    (hidden * torch.randn_like(hidden)).sum().backward()
    torch.optim.AdamW(model.parameters(), 1e-6).step()
    verify_synced(model, new := quantised(model, kind, served)).assert_ok()

    def codes(layer):
        """Without the sign of a zero."""
        data = layer.weight.qdata
        halves = torch.stack([data & 15, data >> 4]) if data.dtype == torch.uint8 else None
        return data.float() if halves is None else halves.masked_fill(halves == 8, 0)

    layers = [name for name, layer in old.named_children() if isinstance(layer, torch.nn.Linear)]
    stale = {f"{x}.weight" for x in layers if not codes(getattr(old, x)).equal(codes(getattr(new, x)))}
    assert stale <= failing(verify_synced(model, old, select="*.weight")).keys()
