"""Precisions and loss scaling. The nets are smooth: in 16 bits, rounding reaches every kink."""

from collections.abc import Iterator

from msgspec.structs import replace

from conformance import spec
from conformance.cases import optimizers
from conformance.cases.nets import CONVNET, GPT, MLP, PLAIN_CONV, Net, transformer_block
from conformance.spec import Case, Data, Optimizer, Start
from conformance.spec.base import kind

_NETS = {"mlp": MLP, "conv": PLAIN_CONV, "convnet": CONVNET, "gpt": GPT}
# A GPU leaves small products, and those of odd sizes, to kernels without TF32.
_CONV = spec.Conv("conv", 16, 32, (3, 3), padding=1, bias=False)
_ON_TENSOR_CORES = {
    "mlp": Net((spec.Linear("fc1", 64, 136), spec.Tanh(), spec.Linear("fc2", 136, 40)), Data((72, 64))),
    "conv": Net((_CONV,), Data((8, 16, 12, 10)), spec.MSE()),
    "convnet": Net((_CONV, spec.BatchNorm("bn", 32), spec.SiLU()), Data((8, 16, 12, 10)), spec.MSE()),
    "gpt": Net(
        (spec.Embedding("tokens", 40, 64), *transformer_block("block", 64, causal=True)), Data((4, 32))
    ),
}
_SCALED: tuple[Optimizer, ...] = (spec.SGD(lr=0.1, momentum=0.9), spec.Adam(lr=0.01), spec.AdamW(lr=0.01))
_SCALER = spec.LossScaler(scale=256.0, growth_factor=4.0, backoff_factor=0.125, growth_interval=2)

# A step has to be several times the spacing of 16-bit weights to show.
_LARGE_STEPS: dict[str, Optimizer] = {
    "sgd": spec.SGD(lr=0.5),
    "momentum": spec.SGD(lr=0.5, momentum=0.9),
    "adam": spec.Adam(lr=0.1),
    "adamw": spec.AdamW(lr=0.1, weight_decay=0.5),
    "adagrad": spec.Adagrad(lr=0.2),
}


def cases() -> Iterator[Case]:
    yield from _precisions()
    yield from _loss_scaling()


def _precisions() -> Iterator[Case]:
    for precision in ("float64", "tf32", "bf16-autocast", "fp16-autocast"):
        for label, net in (_ON_TENSOR_CORES if precision == "tf32" else _NETS).items():
            yield net.case(
                f"{precision}/{label}", precision=precision, optimizer=spec.AdamW(lr=0.01), steps=2
            )
    for label, optimizer in _LARGE_STEPS.items():
        yield MLP.case(f"bf16-weights/{label}", precision="bf16", optimizer=optimizer)
    # Squared gradients underflow fp16, so only SGD can train such weights.
    for label in ("sgd", "momentum"):
        yield MLP.case(f"fp16-weights/{label}", precision="fp16", optimizer=_LARGE_STEPS[label])
    # The gradients' norm fits into fp16, and its square does not.
    steep = Net((spec.Linear("fc", 7, 3),), Data((11, 7), scale=30.0), spec.MSE())
    yield steep.case("clip/steep", clip=spec.ClipNorm(1.0))  # for a backend without fp16
    yield steep.case(
        "fp16-weights/clipped", precision="fp16", clip=spec.ClipNorm(1.0), optimizer=_LARGE_STEPS["sgd"]
    )


def _loss_scaling() -> Iterator[Case]:
    # Overflow on the first step, grow after two clean ones, overflow again, recover.
    overflows = (spec.Injection(1, "fc1.weight"), spec.Injection(4, "fc2.bias", "nan"))
    for case in optimizers.cases():
        if type(case.optimizer) in map(type, _SCALED):
            yield replace(case, name=f"scaler/{case.name}", scaler=_SCALER, injections=overflows, steps=5)
    later = (spec.Injection(2, "fc2.weight"),)
    too_late = (spec.Injection(2, "fc1.weight", after_unscaling=True),)
    for optimizer in _SCALED:
        scaled = MLP.case("", optimizer=optimizer, scaler=_SCALER)
        variants = {
            "clipped": replace(scaled, clip=spec.ClipNorm(0.1), injections=later),
            "accumulated": replace(scaled, data=Data((11, 7), micro_batches=(7, 4)), injections=later),
            "resumed": replace(scaled, resume=spec.Resume(2), start=Start(steps_done=1), steps=4),
            "non-finite-after-unscaling": replace(scaled, injections=too_late, steps=2),
            "fp16-autocast": replace(scaled, precision="fp16-autocast", injections=later),
            "bf16-autocast": replace(scaled, precision="bf16-autocast", injections=later),
        }
        yield from (
            replace(case, name=f"scaler/{kind(optimizer)}/{label}") for label, case in variants.items()
        )
