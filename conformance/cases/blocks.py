"""Today's models as graphs. Their layers have the names that transformers gives them."""

from collections.abc import Callable

from conformance import spec
from conformance.spec import Attend, Branches, Linear, Model, Reshape, Residual, RMSNorm

WIDTH, HEAD_SIZE, VOCABULARY = 24, 6, 29
CAUSAL = Attend(causal=True)

Projection = Callable[[str, int, int], spec.Layer]  # from a name, inputs and outputs


def bias_free(name: str, inputs: int, outputs: int) -> spec.Layer:
    return Linear(name, inputs, outputs, bias=False)


def lora(name: str, inputs: int, outputs: int, before: Model = ()) -> spec.Layer:
    """Of rank 3, with α = 6."""
    low_rank = (bias_free(f"{name}.lora_A", inputs, 3), bias_free(f"{name}.lora_B", 3, outputs))
    return Branches(((bias_free(name, inputs, outputs),), (*before, *low_rank, spec.Scale(2.0))), spec.Add())


def attention(
    name: str,
    join: Attend = CAUSAL,
    *,
    key_heads: int = 2,
    qk_norm: bool = False,
    project: Projection = bias_free,
) -> Model:
    def heads(role: str, count: int) -> Model:
        norm = (RMSNorm(f"{name}.{role}_norm", HEAD_SIZE),) if qk_norm else ()
        split = project(f"{name}.{role}_proj", WIDTH, count * HEAD_SIZE), Reshape((-1, HEAD_SIZE), axis=2)
        return split if role == "v" else (*split, *norm, spec.Rotary(100.0))

    qkv = heads("q", 4), heads("k", key_heads), heads("v", key_heads)
    return Branches(qkv, join), bias_free(f"{name}.o_proj", 4 * HEAD_SIZE, WIDTH)


def swiglu(name: str) -> Model:
    gate, up = (bias_free(f"{name}.{role}_proj", WIDTH, 19) for role in ("gate", "up"))
    return Branches(((gate, spec.SiLU()), (up,)), spec.Multiply()), bias_free(f"{name}.down_proj", 19, WIDTH)


def experts(name: str) -> Model:
    return (spec.Experts(name, WIDTH, 16, experts=4, balance=0.02),)


def decoder(
    attend: Callable[[str], Model] = attention,
    mlp: Callable[[str], Model] = swiglu,
    *,
    blocks: int = 1,
    tied: bool = False,
) -> Model:
    """By default a Llama; with `experts`, a Mixtral."""
    halves = (("input_layernorm", "self_attn", attend), ("post_attention_layernorm", "mlp", mlp))
    return (
        spec.Embedding("embed_tokens", VOCABULARY, WIDTH),
        *(
            Residual((RMSNorm(f"layers.{index}.{norm}", WIDTH), *body(f"layers.{index}.{name}")))
            for index in range(blocks)
            for norm, name, body in halves
        ),
        RMSNorm("norm", WIDTH),
        Linear("lm_head", WIDTH, VOCABULARY, bias=False, tied_to="embed_tokens" if tied else None),
    )


def _tower(name: str, start: int, stop: int) -> Model:
    table = spec.Embedding(f"{name}.table", 13, 7)
    return spec.Slice(start, stop), table, spec.Mean(1), Linear(f"{name}.fc", 7, 9), spec.Tanh()


# Each tower embeds its own columns of the ids, and their dot product is the logit.
TWO_TOWERS: Model = (Branches((_tower("user", 0, 2), _tower("item", 2, 5)), spec.Multiply()), spec.Sum(-1))

VIT: Model = (
    spec.Conv("patches", 3, 12, (2, 2), stride=2),
    Reshape((-1,), axis=2),
    spec.Transpose(1, 2),
    Branches(((spec.Learned("class_token", (1, 12)),), ()), spec.Concat(axis=1)),
    spec.Positions("positions", 7, 12),
    Residual((spec.LayerNorm("ln1", 12), spec.Attention("attn", 12, 2))),
    Residual((spec.LayerNorm("ln2", 12), Linear("up", 12, 19), spec.GELU(), Linear("down", 19, 12))),
    spec.Slice(0, 1, axis=1),
    spec.Flatten(),
    Linear("head", 12, 5),
)
