"""PyTorch, on torch.nn, torch.optim and torch.distributed. The framework loads only in the worker."""

import os
from pathlib import Path

from conformance.adapter import Adapter, Mode, Trainer, cache_folder
from conformance.spec import Case

from ..components import Stored
from ..mode_samples import OPERATORS, REPRESENTATIVE, STRATEGIES
from ..products import FOR_TENSOR_CORES
from .swapping import swap

__all__ = ["ADAPTER", "Stored", "swap"]

_INDUCTOR = {
    "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(cache_folder("inductor"))
}

_REPEATABLE_CUBLAS = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}

# Inductor calls a C++ compiler for every kernel, so it gets fewer cases than the other slow modes.
_COMPILED = ("sgd/nesterov-decay", "adamw/mlp", "pool/avg-ceil-1d", "batchnorm/images", "bf16-autocast/mlp")

# A group of one rank needs one device, so it runs on the device's own backend where a larger one cannot.
_ONE_RANK = {f"{name}_one_rank": name for name in ("ddp", "zero", "fsdp", "tensor")}
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}

_MODES = (
    Mode("eager"),
    Mode("remedied", sample=("sgd/nesterov*", "float64/*")),
    Mode("for_loop", devices=("!cpu",)),  # on the CPU it is what eager runs
    Mode("tf32", devices=("cuda",), sample=FOR_TENSOR_CORES),
    Mode("ieee", devices=("cuda",)),
    Mode("deterministic", _REPEATABLE_CUBLAS, devices=("!cpu",), sample=(*REPRESENTATIVE, "kernel/*")),
    Mode("foreach"),
    Mode("fused"),
    Mode("checkpointed", sample=REPRESENTATIVE),
    Mode("aot_eager", sample=REPRESENTATIVE),
    Mode("compiled", _INDUCTOR, sample=_COMPILED),
    *(Mode(name, _ALONE, sample=REPRESENTATIVE) for name in _ONE_RANK),
    # In order of size, since neighbours with as many ranks share one process group.
    *sorted(
        (
            Mode("ddp", processes=2, sample=REPRESENTATIVE),
            Mode("ddp_own_buffers", processes=2, sample=("batchnorm/images", "model/convnet")),
            Mode("ddp_sync_bn", processes=2, sample=("batchnorm/*", "model/convnet"), devices=("!cpu",)),
            Mode("zero", processes=2, sample=REPRESENTATIVE),
            Mode("fsdp", processes=2, sample=REPRESENTATIVE),
            Mode("tensor", processes=2, sample=REPRESENTATIVE),
            Mode("data_tensor", processes=4, sample=REPRESENTATIVE),
            *(Mode(name, processes=2 ** len(roles), sample=OPERATORS) for name, roles in STRATEGIES.items()),
        ),
        key=lambda mode: mode.processes,
    ),
)
_DISTRIBUTED = {mode.name for mode in _MODES if mode.processes > 1 or mode.name in _ONE_RANK}


def _build(case: Case, mode: str, device: str) -> Trainer:
    from .abilities import require_abilities
    from .data_parallel import naming_backend
    from .group import join
    from .modes import MODES
    from .trainer import TorchTrainer

    mode, is_distributed = _ONE_RANK.get(mode, mode), mode in _DISTRIBUTED
    strategy = MODES[mode]
    if is_distributed:
        strategy, device = naming_backend(strategy), join(device, mode)
    require_abilities(case, device)
    return TorchTrainer(case, strategy, device)


def _open_device(device: str) -> str:
    from .device import open_device

    return open_device(device)


def _gather(value: bytes) -> list[bytes]:
    from .group import gather

    return gather(value)


ADAPTER = Adapter(
    name="torch",
    build=_build,
    open_device=_open_device,
    gather=_gather,
    packages=("torch>=2.10",),
    modes=_MODES,
    declarations=Path(__file__).with_name("declarations.toml"),
)
