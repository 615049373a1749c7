"""distilgpt2 twice, as in an RL loop: laid out for training, and laid out for generating."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY = 6, 12, 768, 1024, 50257


class Projection(nn.Module):
    """A linear layer whose weight is [in, out], the transpose of nn.Linear's."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class Block(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        linear = Projection if fused else nn.Linear
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        inputs = {"c_attn": linear(WIDTH, 3 * WIDTH)} if fused else {n: linear(WIDTH, WIDTH) for n in "qkv"}
        self.attn = nn.ModuleDict(inputs | {"c_proj": linear(WIDTH, WIDTH)})
        self.mlp = nn.ModuleDict({"c_fc": linear(WIDTH, 4 * WIDTH), "c_proj": linear(4 * WIDTH, WIDTH)})

    def forward(self, x: Tensor) -> Tensor:
        *inputs, output = self.attn.values()
        qkv = torch.cat([layer(self.ln_1(x)) for layer in inputs], -1)
        q, k, v = qkv.view(len(x), 3, HEADS, -1).permute(1, 2, 0, 3)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + output(attended.transpose(0, 1).flatten(1))
        return x + self.mlp["c_proj"](functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.h = nn.Sequential(*(Block(fused) for _ in range(LAYERS)))
        self.ln_f = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(len(tokens)))
        return self.ln_f(self.h(x)) @ self.wte.weight.T


def trainer() -> GPT2:
    """float32, with q, k and v apart, in nn.Linear layers."""
    state = {}
    for name, tensor in _pretrained().items():
        weight = tensor.t() if ".c_" in name else tensor
        if "c_attn" in name:
            state |= {name.replace("c_attn", n): part for n, part in zip("qkv", weight.chunk(3), strict=True)}
        else:
            state[name] = weight
    return _build({name: tensor.contiguous().clone() for name, tensor in state.items()}, fused=False)


def generator() -> GPT2:
    """bf16, with q, k and v fused, and every matrix the other way round."""
    return _build({name: tensor.bfloat16() for name, tensor in _pretrained().items()}, fused=True)


def _pretrained() -> dict[str, Tensor]:
    state = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    masks = ".attn.bias"
    return {name.removeprefix("transformer."): w for name, w in state.items() if not name.endswith(masks)}


def _build(state: dict[str, Tensor], *, fused: bool) -> GPT2:
    with torch.device("meta"):
        model = GPT2(fused)
    model.load_state_dict(state, assign=True)
    return model
