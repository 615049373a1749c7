"""Correct training steps on tiny models from transformers, for counting `verify_step`'s false alarms.

Every model is built from its configuration, with dropout on, and nothing is downloaded. The checks were
shaped on `TUNED`. `HELD_OUT` is for counting, so move a model out of it once a check is fitted to it.
"""

import copy
import re

import torch
import transformers

ROWS, TOKENS, VOCABULARY, CLASSES, PIXELS, MELS, FRAMES = 4, 24, 100, 5, 32, 16, 48
PAD, BOS, EOS, MASK, FIRST_WORD = 0, 1, 3, 4, 5  # CLIP reads an EOS of 2 as a legacy configuration
IGNORED = -100

# Each value, under the names that configurations give it. A configuration gets the fields that it has.
SMALL = [
    (VOCABULARY, "vocab_size decoder_vocab_size"),
    (32, "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim pooler_hidden_size"),
    (64, "intermediate_size ffn_dim ffn_hidden_size d_ff encoder_ffn_dim decoder_ffn_dim"),
    (32, "moe_intermediate_size shared_expert_intermediate_size"),
    (2, "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads"),
    (8, "head_dim d_kv"),
    (4, "num_experts num_local_experts n_routed_experts"),
    (2, "num_experts_per_tok"),
    (PIXELS, "image_size"),
    (8, "patch_size"),
    (PAD, "pad_token_id"),
    (BOS, "bos_token_id decoder_start_token_id"),
    (EOS, "eos_token_id forced_eos_token_id"),
    (False, "use_cache"),
]
DROPOUT = re.compile(r"dropout(_prob|_rate)?$|pdrop$|^drop_(path|connect)_rate$")


def text(generator):
    """Rows of unequal lengths, from BOS to EOS, padded on the right to the longest."""
    lengths = TOKENS - torch.randperm(TOKENS // 2 + 1, generator=generator)[:ROWS]
    mask = torch.arange(lengths.max()) < lengths[:, None]
    ids = torch.randint(FIRST_WORD, VOCABULARY, mask.shape, generator=generator)
    ids[:, 0] = BOS
    ids[torch.arange(ROWS), lengths - 1] = EOS
    return {"input_ids": ids.masked_fill(~mask, PAD), "attention_mask": mask.long()}


def causal(generator):
    batch = text(generator)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}


def masked(generator):
    """BERT's masking: of a row's words 15% are predicted; of those 80% are masked and 10% replaced."""
    batch = text(generator)
    ids = batch["input_ids"]
    words = ids >= FIRST_WORD
    order, fate = torch.rand(2, *ids.shape, generator=generator)
    rank = order.masked_fill(~words, 2).argsort(1).argsort(1)
    chosen = rank < (0.15 * words.sum(1, keepdim=True)).round()
    others = torch.randint(FIRST_WORD, VOCABULARY, ids.shape, generator=generator)
    inputs = torch.where(chosen & (fate > 0.9), others, ids).masked_fill(chosen & (fate < 0.8), MASK)
    return batch | {"input_ids": inputs, "labels": ids.masked_fill(~chosen, IGNORED)}


def sequences(generator):
    return text(generator) | {"labels": torch.randint(CLASSES, (ROWS,), generator=generator)}


def tokens(generator):
    batch = text(generator)
    labels = torch.randint(CLASSES, batch["input_ids"].shape, generator=generator)
    return batch | {"labels": labels.masked_fill(batch["input_ids"] < FIRST_WORD, IGNORED)}


def target(generator):
    """A decoder's labels, without the BOS that the model puts before them."""
    return causal(generator)["labels"][:, 1:].contiguous()


def translation(generator):
    return text(generator) | {"labels": target(generator)}


def speech(generator):
    features = torch.randn(ROWS, MELS, FRAMES, generator=generator)
    return {"input_features": features, "labels": target(generator)}


def pixels(generator):
    return {"pixel_values": torch.randn(ROWS, 3, PIXELS, PIXELS, generator=generator)}


def images(generator):
    return pixels(generator) | {"labels": torch.randint(CLASSES, (ROWS,), generator=generator)}


def captions(generator):
    return text(generator) | pixels(generator)


HEADS = {
    causal: "AutoModelForCausalLM",
    masked: "AutoModelForMaskedLM",
    sequences: "AutoModelForSequenceClassification",
    tokens: "AutoModelForTokenClassification",
    translation: "AutoModelForSeq2SeqLM",
    speech: "AutoModelForSpeechSeq2Seq",
    images: "AutoModelForImageClassification",
    captions: "AutoModel",
}

AUXILIARY = {"output_router_logits": True}  # adds the router's balancing loss
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
PYRAMID = STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]}
SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "patch_size": 4, "window_size": 4}
SWITCH = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "decoder_start_token_id": BOS}
DEEPSEEK = {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 2, "num_key_value_heads": 4}
DEEPSEEK |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
EFFICIENTNET = {"in_channels": [32, 16], "out_channels": [16, 32], "kernel_sizes": [3, 5], "strides": [1, 2]}
EFFICIENTNET |= {"num_block_repeats": [1, 2], "expand_ratios": [1, 4], "hidden_dim": 1280}
EFFICIENTNET |= {"width_coefficient": 1.0, "depth_coefficient": 1.0}
EFFICIENTNET |= {"initializer_range": 0.3}  # also draws the batch norms' scales: at 0.02 gradients vanish

# By model type: the batch maker, and the fields that SMALL does not settle.
_TUNED = {
    "gpt2": (causal, {}),
    "llama": (causal, {}),
    "gemma2": (causal, WINDOW | {"query_pre_attn_scalar": 8}),
    "opt": (causal, {}),
    "falcon": (causal, {}),
    "mamba": (causal, {"state_size": 4}),
    "bert": (masked, {}),
    "albert": (masked, {}),
    "distilbert": (sequences, {"hidden_dim": 64}),
    "electra": (tokens, {}),
    "t5": (translation, {"decoder_start_token_id": BOS}),
    "marian": (translation, {}),
    "mbart": (translation, {}),
    "whisper": (speech, {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2}),
    "vit": (images, {}),
    "swin": (images, SWIN),
    "deit": (images, {"architectures": ["DeiTForImageClassification"]}),
    "clip": (captions, {"projection_dim": 32}),
    "mixtral": (causal, AUXILIARY),
    "qwen2_moe": (causal, {}),
    "switch_transformers": (translation, SWITCH),
    "deepseek_v3": (causal, DEEPSEEK | {"v_head_dim": 8}),
    "resnet": (images, STAGES),
    "convnext": (images, STAGES | {"num_stages": 2, "patch_size": 4}),
    "mobilenet_v2": (images, {"depth_multiplier": 0.25, "output_stride": 8}),
    "qwen3": (causal, {}),
    "phi": (causal, {}),
    "bloom": (causal, {}),
    "gpt_neox": (causal, {}),
    "gemma3_text": (causal, WINDOW | {"query_pre_attn_scalar": 8}),
    "falcon_mamba": (causal, {"state_size": 4}),
    "roberta": (masked, {}),
    "modernbert": (masked, {"local_attention": 8, "cls_token_id": BOS, "sep_token_id": EOS}),
    "deberta-v2": (sequences, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "roformer": (tokens, {}),
    "bart": (translation, {}),
    "mt5": (translation, {}),
    "pegasus": (translation, {}),
    "dinov2": (images, {}),
    "beit": (images, {"use_relative_position_bias": True}),
    "swinv2": (images, SWIN),
    "siglip": (captions, {}),
    "olmoe": (causal, AUXILIARY),
    "qwen3_moe": (causal, {"norm_topk_prob": True}),
    "gpt_oss": (causal, WINDOW | AUXILIARY),
    "granitemoe": (causal, {}),
    "regnet": (images, STAGES | {"groups_width": 8}),
    "efficientnet": (images, EFFICIENTNET),
    "convnextv2": (images, STAGES | {"num_stages": 2, "patch_size": 4}),
    "gemma": (causal, {}),
    "olmo": (causal, {}),
    "helium": (causal, {}),
    "glm": (causal, {}),
    "nemotron": (causal, {}),
    "smollm3": (causal, {}),
    "arcee": (causal, {}),
    "persimmon": (causal, {}),
    "exaone4": (causal, {}),
    "seed_oss": (causal, {}),
    "flex_olmo": (causal, {}),
    "granitemoeshared": (causal, {}),
    "hunyuan_v1_moe": (causal, {"moe_topk": 2}),
    "minimax_m2": (causal, {}),
    "camembert": (masked, {}),
    "rembert": (masked, {}),
    "xlm-roberta-xl": (masked, {}),
    "eurobert": (masked, {}),
    "layoutlm": (sequences, {}),
    "roberta-prelayernorm": (sequences, {}),
    "nomic_bert": (tokens, {}),
    "blenderbot": (translation, {}),
    "mvp": (translation, {}),
    "longt5": (translation, {"decoder_start_token_id": BOS, "local_radius": 3}),
    "vit_msn": (images, {}),
    "dinov2_with_registers": (images, {}),
    "mobilevit": (
        images,
        {
            "hidden_sizes": [8, 8, 8],
            "neck_hidden_sizes": [8, 8, 8, 8, 8, 8, 16],
            "patch_size": 2,
            "output_stride": 8,
        },
    ),
    "segformer": (images, PYRAMID | {"sr_ratios": [2, 1]}),
    "mobilevitv2": (images, {"width_multiplier": 0.125, "patch_size": 1}),
    "pvt_v2": (images, PYRAMID | {"sr_ratios": [2, 1]}),
    "swiftformer": (images, {"depths": [1, 1], "embed_dims": [16, 32], "downsamples": [True, True]}),
    "xlm": (masked, {"emb_dim": 32, "pad_index": PAD}),
}
_HELD_OUT = {
    "gpt_neox_japanese": (causal, {}),
    "olmo3": (causal, {}),
    "cohere2": (causal, {}),
    "glm4": (causal, {}),
    "apertus": (causal, {}),
    "ernie4_5": (causal, {}),
    "hunyuan_v1_dense": (causal, {}),
    "vaultgemma": (causal, {}),
    "ministral": (causal, {}),
    "bitnet": (causal, {}),
    "nanochat": (causal, {}),
    "solar_open": (causal, {}),
    "afmoe": (causal, {}),
    "jais2": (causal, {}),
    "ibert": (masked, {}),
    "mobilebert": (masked, {}),
    "pegasus_x": (translation, {}),
    "bigbird_pegasus": (translation, {}),
    "nllb-moe": (translation, {}),
    "led": (translation, {}),
    "codegen": (causal, {"rotary_dim": 4}),
    "gpt_neo": (causal, {"attention_types": [[["global", "local"], 1]], "window_size": 8}),
    "mamba2": (causal, {"state_size": 4, "num_heads": 8, "n_groups": 1, "chunk_size": 8}),
    "hgnet_v2": (
        images,
        {
            "stem_channels": [3, 8, 8],
            "stage_in_channels": [8, 16, 16, 16],
            "stage_mid_channels": [8, 8, 8, 8],
            "stage_out_channels": [16, 16, 16, 16],
            "stage_num_blocks": [1, 1, 1, 1],
            "stage_numb_of_layers": [2, 2, 2, 2],
            "hidden_sizes": [16, 16, 16, 16],
        },
    ),
    "textnet": (
        images,
        {
            "stem_out_channels": 8,
            "hidden_sizes": [8, 8, 16, 16, 16],
            "conv_layer_kernel_sizes": [[[3, 3]], [[3, 3], [1, 3]], [[3, 1]], [[3, 3]]],
            "conv_layer_strides": [[1], [2, 1], [1], [2]],
        },
    ),
    "pvt": (images, PYRAMID | {"sequence_reduction_ratios": [2, 1]}),
}
TUNED, HELD_OUT = tuple(_TUNED), tuple(_HELD_OUT)


def shrunk(default):
    """The fields that make a default configuration tiny and turn its dropout on."""
    fields = vars(default)
    small = {name: value for value, names in SMALL for name in names.split() if name in fields}
    dropout = {name: 0.1 for name in fields if DROPOUT.search(name)}
    return small | dropout | {name: shrunk(fields[name]) for name in default.sub_configs}


def arguments(name, precision, seed=0, device="cpu"):
    """`verify_step`'s arguments for one architecture, in "float32" or under "bf16" autocast."""
    autocast = {"float32": False, "bf16": True}[precision]
    make_batch, own = (_TUNED | _HELD_OUT)[name]
    fields = shrunk(transformers.AutoConfig.for_model(name)) | own
    if make_batch in (sequences, tokens, images):
        fields["num_labels"] = CLASSES
    options = {"return_loss": True} if make_batch is captions else {}

    def build():
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(name, **copy.deepcopy(fields))
        model = getattr(transformers, HEADS[make_batch]).from_config(config).to(device).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=100)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def step(run, batch):
        run["optimizer"].zero_grad()
        with torch.autocast(device, dtype=torch.bfloat16, enabled=autocast):
            loss = run["model"](**batch, **options).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(run["model"].parameters(), 1.0)
        run["optimizer"].step()
        run["scheduler"].step()
        return loss.detach()

    generator = torch.Generator().manual_seed(seed)
    batches = [{key: x.to(device) for key, x in make_batch(generator).items()} for _ in range(3)]
    return {"build": build, "step": step, "batches": batches, "settings": {"clip_norm": 1.0}}
