"""Live models of transformers and PEFT against what their own `save_pretrained` writes."""

import copy

import pytest

from conformance import snapshot, verify_changed, verify_synced
from conformance.tensors.formats.safetensors_file import read_arrays, write_arrays

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = SMALL | {"vocab_size": 32, "num_key_value_heads": 2}
IMAGE = SMALL | {"image_size": 8, "patch_size": 4}


@pytest.fixture
def build(torch):
    tf = pytest.importorskip("transformers")

    def model(kind, seed=0, **settings):
        torch.manual_seed(seed)
        if kind == "llava":
            parts = {"vision_config": tf.CLIPVisionConfig(**IMAGE), "text_config": tf.LlamaConfig(**TEXT)}
            built = tf.LlavaForConditionalGeneration(tf.LlavaConfig(**parts))
        elif kind == "vit":
            built = tf.ViTForImageClassification(tf.ViTConfig(**IMAGE))
        else:
            built = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **TEXT, **settings))
        return trained(built)

    return model


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += parameter.data.clone().normal_()
    return model


def failures(result):
    return [row.state for row in result.rows if not row.ok]


def spoil(file, part):
    arrays, metadata = read_arrays(file)
    name = next(name for name in arrays if part in name)
    write_arrays(file, arrays | {name: arrays[name] + 1}, metadata)


@pytest.mark.parametrize(
    ("kind", "part"),
    [("vit", "query"), ("gpt_neox", "embed_out"), ("llava", "lm_head"), ("mixtral", "experts.3.w3")],
)
def test_save_pretrained(kind, part, build, torch, tmp_path):
    old, model = build(kind, 1), build(kind)
    old.save_pretrained(tmp_path / "old", max_shard_size="6KB")
    model.save_pretrained(folder := tmp_path / "new")
    before = snapshot(model)
    verify_synced(torch.nn.DataParallel(model), folder, previous=tmp_path / "old").assert_ok()
    verify_synced(folder, copy.deepcopy(model).bfloat16()).assert_ok()
    for digest in (False, True):
        verify_synced(folder, model, previous=snapshot(old, digest=digest)).assert_ok()
    verify_synced(folder, type(model).from_pretrained(folder)).assert_ok()
    verify_changed(tmp_path / "old", model).assert_ok()
    assert verify_synced(folder, old, previous=snapshot(old)).diagnosis == (
        "no sync: the target is as it was",
    )
    if kind != "mixtral":  # a snapshot keeps the library's names, but not its way of fusing
        verify_synced(folder, snapshot(model, digest=True)).assert_ok()
    spoil(folder / "model.safetensors", part)
    assert failures(verify_synced(model, folder)) == failures(verify_synced(folder, model)) == ["wrong"]
    assert verify_synced(before, model).ok


def test_a_map_written_for_the_saved_names_still_holds(build, tmp_path):
    (model := build("gpt_neox")).save_pretrained(tmp_path)
    verify_synced(model, tmp_path, map={"lm_head.weight": "embed_out.weight"}).assert_ok()


def test_the_config_says_whether_a_head_may_be_absent(build, tmp_path):
    tied = build("llama", tie_word_embeddings=True)
    tied.save_pretrained(tmp_path)
    copies = {name: tensor.bfloat16() for name, tensor in tied.state_dict().items()}
    assert verify_synced(tied, tmp_path).ok
    assert verify_synced(tmp_path, copies).ok
    tied.config.tie_word_embeddings = False
    tied.config.save_pretrained(tmp_path)
    assert failures(verify_synced(tied, tmp_path)) == ["missing"]


ADAPTERS = {
    "lora": lambda peft: peft.LoraConfig(r=2, modules_to_save=["lm_head"]),
    "dora on the embedding": lambda peft: peft.LoraConfig(
        r=2, use_dora=True, target_modules=["embed_tokens", "q_proj"]
    ),
    "p-tuning": lambda peft: peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    ),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_folder(kind, build, torch, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama"), ADAPTERS[kind](peft))
    old = snapshot(model)
    trained(model).save_pretrained(tmp_path)
    before, random_state = snapshot(model), torch.get_rng_state()
    verify_synced(model, tmp_path).assert_ok()
    verify_synced(tmp_path, model, previous=old).assert_ok()
    verify_synced(tmp_path, snapshot(model, digest=True)).assert_ok()
    assert verify_synced(tmp_path, model, previous=before).status == "inconclusive"
    assert verify_synced(tmp_path, old).status == "fail"
    assert verify_synced(before, model).ok
    assert torch.equal(random_state, torch.get_rng_state())
    spoil(tmp_path / "adapter_model.safetensors", "")
    assert failures(verify_synced(model, tmp_path)) == ["wrong"]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_frozen_layer_in_an_adapter_folder_need_not_move(build, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, target_modules=["lm_head"]))
    for name in ("old", "same"):
        model.save_pretrained(tmp_path / name)
    trained(model).save_pretrained(tmp_path / "new")
    verify_changed(tmp_path / "old", tmp_path / "new").assert_ok()
    assert failures(verify_changed(tmp_path / "old", tmp_path / "same")) == ["unchanged"] * 2


def test_several_adapters_and_a_trained_layer_that_none_saves(build, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2))
    model.add_adapter("other", peft.LoraConfig(r=2))
    model.save_pretrained(tmp_path)
    for path in (tmp_path, tmp_path / "other", tmp_path / "adapter_model.safetensors"):
        verify_synced(model, path).assert_ok()
    spoil(tmp_path / "other/adapter_model.safetensors", "lora_A")
    model.base_model.model.lm_head.requires_grad_(True)
    assert sorted(failures(verify_synced(model, tmp_path))) == ["missing", "wrong"]


def test_an_adapter_that_transformers_added(build, tmp_path):
    model = build("llama")
    model.add_adapter(pytest.importorskip("peft").LoraConfig(r=2))
    model.save_pretrained(tmp_path)
    verify_synced(model, tmp_path).assert_ok()
    assert failures(verify_synced(trained(model), tmp_path)) == ["wrong"] * 4
