"""Models that branch, join and share: each node alone, then Llama, experts, packing, LoRA and dropout."""

from collections.abc import Iterator
from functools import partial

from conformance import spec
from conformance.cases.blocks import TWO_TOWERS, VIT, WIDTH, attention, decoder, experts, lora, swiglu
from conformance.cases.nets import Net
from conformance.cases.optimizers import FRESH
from conformance.spec import AdamW, Attend, Branches, Case, CrossEntropy, Data, Dropout, Linear, Residual

_ROWS, _SEQUENCES, _TOKENS = Data((8, 7)), Data((4, 7, WIDTH)), Data((4, 9))
_UNEVEN_TOKENS = Data((6, 9), micro_batches=(4, 2))
_IGNORING = CrossEntropy(ignore_index=-100)
_ADAMW = AdamW(lr=0.003, beta2=0.95, weight_decay=0.1)
_PACKED = Attend(causal=True, packed=True)
_BASE = ("embed_tokens.*", "*norm.weight", "*_proj.weight", "lm_head.*")  # all but LoRA's own


def _net(data: Data, *layers: spec.Layer) -> Net:
    return Net(layers, data, spec.MSE())


def _forked(join: spec.Join, second: int = 19) -> Net:
    return _net(_ROWS, Branches(((Linear("a", 7, 19), spec.Tanh()), (Linear("b", 7, second),)), join))


def _attending(join: Attend, **options: int) -> Net:
    return _net(_SEQUENCES, *attention("attn", join, **options))  # type: ignore[arg-type]


def _experts(data: Data = _SEQUENCES, hidden: int = 16, experts: int = 4, **options: float) -> Net:
    return _net(data, spec.Experts("moe", WIDTH, hidden, experts, **options))  # type: ignore[arg-type]


def _dropping(data: Data, *layers: spec.Layer) -> Net:
    return _net(data, Linear("fc1", 7, 49), spec.Tanh(), *layers, Linear("fc2", 49, 5))


_TWIN = (Linear("fc", 7, 7), spec.BatchNorm("bn", 7), spec.Tanh())
_MASKED = Data((24, 7))  # enough draws to tell a rate, and a mask that came before

_NETS: dict[str, Net] = {
    "graph/add": _forked(spec.Add()),
    "graph/multiply": _forked(spec.Multiply()),
    "graph/gate": _forked(spec.Multiply(), second=1),
    "graph/concat": _forked(spec.Concat(), second=5),
    "graph/shared": _net(_ROWS, *_TWIN, spec.Shared(_TWIN)),
    "graph/mean-of-tokens": _net(_SEQUENCES, Linear("fc", WIDTH, 5), spec.Tanh(), spec.Mean(1)),
    "graph/swiglu": _net(_SEQUENCES, *swiglu("mlp")),
    "graph/vit": Net(VIT, Data((5, 3, 4, 6))),
    "graph/two-towers": Net(TWO_TOWERS, Data((11, 5)), spec.BCEWithLogits()),
    "attend/grouped": _attending(Attend()),
    "attend/one-key-head": _attending(Attend(causal=True), key_heads=1),
    "attend/qk-norm": _attending(Attend(causal=True), qk_norm=True),
    "attend/window": _attending(Attend(causal=True, window=3)),
    "attend/two-sided-window": _attending(Attend(window=2), key_heads=4),
    "attend/soft-cap": _attending(Attend(causal=True, soft_cap=1.5)),
    "attend/padded": _attending(Attend(padded=True)),
    "packing/documents": _attending(Attend(packed=True)),
    "experts/top-2": _experts(),
    "experts/top-1": _experts(top_k=1, normalized=False),
    "experts/balanced": _experts(balance=0.1),
    "experts/micro-batches": _experts(Data((6, 7, WIDTH), micro_batches=(4, 2)), balance=0.1),
    "experts/odd-sizes": _experts(hidden=7, experts=5, top_k=3),
    "lora/linear": _net(_ROWS, lora("fc", 7, 19)),
    "dropout/mlp": _dropping(_MASKED, Dropout("drop", 0.3)),
    "dropout/after-relu": _dropping(_MASKED, spec.ReLU(), Dropout("drop", 0.1)),
    "dropout/two-layers": _dropping(
        _MASKED, Dropout("first", 0.4), Linear("fc", 49, 49), Dropout("second", 0.4)
    ),
    "dropout/micro-batches": _dropping(Data((30, 7), micro_batches=(16, 14)), Dropout("drop", 0.4)),
    "dropout/stochastic-depth": _net(
        Data((640, 3)),
        Residual((Linear("fc", 3, 3), spec.Tanh(), Dropout("depth", 0.3, whole_examples=True))),
    ),
}


def _llama(name: str, model: spec.Model, data: Data = _TOKENS, **fields: object) -> Case:
    return Net(model, data, _IGNORING).case(name, **{"optimizer": _ADAMW, "steps": 2} | fields)


def _lora_with_dropout(name: str, inputs: int, outputs: int) -> spec.Layer:
    return lora(name, inputs, outputs, (Dropout(f"{name}.lora_dropout", 0.25),))


def cases() -> Iterator[Case]:
    yield from (net.case(name, steps=2) for name, net in _NETS.items())
    # Two tokens reach at most four of the eight experts. The others' decay and momentum go on.
    yield _experts(Data((2, WIDTH)), experts=8).case("experts/idle", optimizer=_ADAMW)
    yield _experts().case("experts/bf16-weights", precision="bf16", steps=2)
    yield _NETS["dropout/mlp"].case("dropout/resumed", resume=spec.Resume(2))
    yield _NETS["dropout/mlp"].case("dropout/bf16-autocast", precision="bf16-autocast")
    yield _NETS["attend/grouped"].case("attend/float64", precision="float64", steps=2)
    head = Net((Linear("fc", 7, 19), spec.SoftCap(1.5)), Data((11, 7)))
    yield head.case("loss/soft-capped-logits")
    yield head.case("loss/z-loss", loss=CrossEntropy(0.1, -100, z_loss=0.01))

    llama, mixtral = decoder(), decoder(mlp=experts)
    yield _llama("llama/block", llama)
    yield _llama(
        "llama/recipe", decoder(blocks=2, tied=True), clip=spec.ClipNorm(1.0), schedule=spec.Cosine(10)
    )
    yield _llama("llama/fresh", llama, start=FRESH)
    yield _llama("llama/bf16-autocast", llama, precision="bf16-autocast")
    yield _llama("llama/qk-norm", decoder(partial(attention, qk_norm=True)))
    yield _llama("llama/window", decoder(partial(attention, join=Attend(causal=True, window=4))))
    capped = decoder(partial(attention, join=Attend(causal=True, soft_cap=1.5)))
    yield _llama("llama/soft-caps", (*capped, spec.SoftCap(2.0)), loss=CrossEntropy(z_loss=0.01))
    yield _llama("packing/llama", decoder(partial(attention, join=_PACKED)), _UNEVEN_TOKENS)
    yield _llama("packing/window", decoder(partial(attention, join=Attend(True, 3, packed=True))))
    yield _llama("experts/mixtral", mixtral)
    yield _llama("experts/mixtral-two-blocks", decoder(mlp=experts, blocks=2))
    yield _llama("experts/mixtral-packed", decoder(partial(attention, join=_PACKED), experts), _UNEVEN_TOKENS)
    yield _llama("experts/mixtral-bf16-autocast", mixtral, precision="bf16-autocast")
    yield _llama("lora/llama", decoder(partial(attention, project=lora)), frozen=_BASE)
    yield _llama("lora/llama-dropout", decoder(partial(attention, project=_lora_with_dropout)), frozen=_BASE)
