"""PyTorch, on torch.nn and torch.optim. The framework loads only in the worker."""

from pathlib import Path

from conformance.adapter import Adapter, Mode, Trainer
from conformance.spec import Case


def _build(case: Case, mode: str, device: str) -> Trainer:
    from .trainer import TorchTrainer

    return TorchTrainer(case, mode, device)


def _open_device(device: str) -> str:
    from .device import open_device

    return open_device(device)


ADAPTER = Adapter(
    name="torch",
    build=_build,
    open_device=_open_device,
    packages=("torch",),
    modes=(Mode("eager"), Mode("foreach"), Mode("fused")),
    declarations=Path(__file__).with_name("declarations.toml"),
)
