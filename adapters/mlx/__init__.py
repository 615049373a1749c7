"""MLX, on mlx.nn and mlx.optimizers. The framework loads only in the worker."""

from pathlib import Path

from conformance.adapter import CHAINS, Adapter, InputError, Mode, Trainer
from conformance.spec import Case

from ..graphs import GRAPHS

# On the CPU, each fused kernel takes the C++ compiler about a second.
_COMPILED_SAMPLE = ("sgd/nesterov-decay", "params/groups-scheduled-adamw", "accumulate/batchnorm-sgd")
_REMEDIED_SAMPLE = ("adam/*", "adamw/*", "adafactor/*", "groupnorm/*", "float64/*")


def _build(case: Case, mode: str, device: str) -> Trainer:
    from .trainer import MLXTrainer

    return MLXTrainer(case, compiled=mode == "compiled", remedied=mode == "remedied")


def _open_device(device: str) -> str:
    import mlx.core as mx

    if device != "cpu":
        raise InputError(f"the mlx backend runs on cpu only, not on {device}")
    mx.set_default_device(mx.Device(mx.cpu))
    return ""


ADAPTER = Adapter(
    name="mlx",
    build=_build,
    supports=(*CHAINS, *GRAPHS),
    open_device=_open_device,
    packages=("mlx>=0.31.2",),
    modes=(
        Mode("eager"),
        Mode("remedied", sample=_REMEDIED_SAMPLE),
        Mode("compiled", sample=_COMPILED_SAMPLE),
    ),
    declarations=Path(__file__).with_name("declarations.toml"),
)
