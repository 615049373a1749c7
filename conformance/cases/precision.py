"""Precisions and loss scaling. The nets are smooth: in 16 bits, rounding reaches every kink."""

from collections.abc import Iterator

from msgspec.structs import replace

from conformance.cases import optimizers
from conformance.cases.nets import CONVNET, GPT, MLP, PLAIN_CONV
from conformance.spec import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Case,
    ClipNorm,
    Data,
    Injection,
    LossScaler,
    Optimizer,
    Resume,
    Start,
)
from conformance.spec.base import kind

_NETS = {"mlp": MLP, "conv": PLAIN_CONV, "convnet": CONVNET, "gpt": GPT}
_SCALED: tuple[Optimizer, ...] = (SGD(lr=0.1, momentum=0.9), Adam(lr=0.01), AdamW(lr=0.01))
_SCALER = LossScaler(scale=256.0, growth_factor=4.0, backoff_factor=0.125, growth_interval=2)

# A step has to be several times the spacing of 16-bit weights to show.
_LARGE_STEPS: dict[str, Optimizer] = {
    "sgd": SGD(lr=0.5),
    "momentum": SGD(lr=0.5, momentum=0.9),
    "adam": Adam(lr=0.1),
    "adamw": AdamW(lr=0.1, weight_decay=0.5),
    "adagrad": Adagrad(lr=0.2),
}


def cases() -> Iterator[Case]:
    yield from _precisions()
    yield from _loss_scaling()


def _precisions() -> Iterator[Case]:
    for precision in ("float64", "tf32", "bf16-autocast", "fp16-autocast"):
        for label, net in _NETS.items():
            yield net.case(f"{precision}/{label}", precision=precision, optimizer=AdamW(lr=0.01), steps=2)
    for label, optimizer in _LARGE_STEPS.items():
        yield MLP.case(f"bf16-weights/{label}", precision="bf16", optimizer=optimizer)
    # Squared gradients underflow fp16, so only SGD can train such weights.
    for label in ("sgd", "momentum"):
        yield MLP.case(f"fp16-weights/{label}", precision="fp16", optimizer=_LARGE_STEPS[label])


def _loss_scaling() -> Iterator[Case]:
    # Overflow on the first step, grow after two clean ones, overflow again, recover.
    overflows = (Injection(1, "fc1.weight"), Injection(4, "fc2.bias", "nan"))
    for case in optimizers.cases():
        if type(case.optimizer) in map(type, _SCALED):
            yield replace(case, name=f"scaler/{case.name}", scaler=_SCALER, injections=overflows, steps=5)
    later = (Injection(2, "fc2.weight"),)
    too_late = (Injection(2, "fc1.weight", after_unscaling=True),)
    for optimizer in _SCALED:
        scaled = MLP.case("", optimizer=optimizer, scaler=_SCALER)
        variants = {
            "clipped": replace(scaled, clip=ClipNorm(0.1), injections=later),
            "accumulated": replace(scaled, data=Data((11, 7), micro_batches=(7, 4)), injections=later),
            "resumed": replace(scaled, resume=Resume(2), start=Start(steps_done=1), steps=4),
            "non-finite-after-unscaling": replace(scaled, injections=too_late, steps=2),
            "fp16-autocast": replace(scaled, precision="fp16-autocast", injections=later),
            "bf16-autocast": replace(scaled, precision="bf16-autocast", injections=later),
        }
        yield from (
            replace(case, name=f"scaler/{kind(optimizer)}/{label}") for label, case in variants.items()
        )
