"""transformers' decoders, said twice: as a config, and as the layers of the spec that it stands for."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from conformance import spec
from conformance.spec import Branches, Linear, Model, Residual, RMSNorm


@dataclass(frozen=True)
class Sizes:
    """All that a config is told."""

    vocabulary: int
    width: int
    blocks: int
    heads: int
    key_heads: int
    head_size: int
    hidden: int
    eps: float
    rotary_base: float
    window: int | None
    packed: bool
    qk_norm: bool
    tied_to: str | None
    experts: spec.Experts | None


def family(s: Sizes) -> tuple[str, dict[str, Any]]:
    """The plainest model type that has it all, and the arguments of its config."""
    config = {
        "vocab_size": s.vocabulary,
        "hidden_size": s.width,
        "num_hidden_layers": s.blocks,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.key_heads,
        "head_dim": s.head_size,
        "intermediate_size": s.hidden,
        "rms_norm_eps": s.eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": s.rotary_base},
        "tie_word_embeddings": bool(s.tied_to),
    }
    if s.window:
        config["sliding_window"] = s.window
        config |= {"use_sliding_window": True, "max_window_layers": 0} if s.qk_norm else {}
    if not s.experts:
        return "qwen3" if s.qk_norm else "mistral" if s.window else "llama", config
    config |= {"num_experts_per_tok": s.experts.top_k}
    if s.experts.balance:
        config |= {"output_router_logits": True, "router_aux_loss_coef": s.experts.balance}
    if not s.qk_norm:
        return "mixtral", config | {"num_local_experts": s.experts.experts}
    own = {"moe_intermediate_size": s.hidden, "norm_topk_prob": s.experts.normalized}
    return "qwen3_moe", config | own | {"num_experts": s.experts.experts}


def layers(s: Sizes) -> Model:
    """Each is named by the path of its module."""
    halves = (("input_layernorm", "self_attn", _attention), ("post_attention_layernorm", "mlp", _mlp))
    return (
        spec.Embedding("model.embed_tokens", s.vocabulary, s.width),
        *(
            Residual((RMSNorm(f"{block}.{norm}", s.width, s.eps), *body(f"{block}.{name}", s)))
            for block in (f"model.layers.{index}" for index in range(s.blocks))
            for norm, name, body in halves
        ),
        RMSNorm("model.norm", s.width, s.eps),
        Linear("lm_head", s.width, s.vocabulary, bias=False, tied_to=s.tied_to),
    )


def _attention(path: str, s: Sizes) -> Model:
    def heads(role: str, count: int) -> Model:
        project = Linear(f"{path}.{role}_proj", s.width, count * s.head_size, bias=False)
        split = project, spec.Reshape((count, s.head_size), axis=2)
        norm = (RMSNorm(f"{path}.{role}_norm", s.head_size, s.eps),) if s.qk_norm else ()
        return split if role == "v" else (*split, *norm, spec.Rotary(s.rotary_base))

    qkv = heads("q", s.heads), heads("k", s.key_heads), heads("v", s.key_heads)
    join = spec.Attend(causal=True, window=s.window, packed=s.packed)
    return Branches(qkv, join), Linear(f"{path}.o_proj", s.heads * s.head_size, s.width, bias=False)


def _mlp(path: str, s: Sizes) -> Model:
    if e := s.experts:
        plain = spec.Experts(path, s.width, s.hidden, e.experts, e.top_k, balance=e.balance)
        return (replace(plain, normalized=e.normalized) if s.qk_norm else plain,)  # Mixtral has no switch
    gate, up = (Linear(f"{path}.{role}_proj", s.width, s.hidden, bias=False) for role in ("gate", "up"))
    down = Linear(f"{path}.down_proj", s.hidden, s.width, bias=False)
    return Branches(((gate, spec.SiLU()), (up,)), spec.Multiply()), down
