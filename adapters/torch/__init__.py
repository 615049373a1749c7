"""PyTorch, on torch.nn, torch.optim and torch.distributed. The framework loads only in the worker."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from conformance.adapter import Adapter, Mode, Trainer, cache_folder
from conformance.spec import Case

from ..components import OWN_COMPILER, Component, Kind, Role, Stored, swapped_in
from ..mode_samples import EXPERTS, HEADS, OPERATORS, STRATEGIES, WITH_GRAPHS
from ..products import FOR_TENSOR_CORES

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
    Mode("deterministic", _REPEATABLE_CUBLAS, devices=("!cpu",), sample=(*WITH_GRAPHS, "kernel/*")),
    Mode("foreach"),
    Mode("fused"),
    Mode("checkpointed", sample=WITH_GRAPHS),
    Mode("chunked_loss", sample=HEADS),
    Mode("aot_eager", sample=WITH_GRAPHS),
    Mode("compiled", _INDUCTOR, sample=_COMPILED),
    *(Mode(name, _ALONE, sample=WITH_GRAPHS) for name in _ONE_RANK),
    # In order of size, since neighbours with as many ranks share one process group.
    *sorted(
        (
            Mode("ddp", processes=2, sample=WITH_GRAPHS),
            Mode("ddp_own_buffers", processes=2, sample=("batchnorm/images", "model/convnet")),
            Mode("ddp_sync_bn", processes=2, sample=("batchnorm/*", "model/convnet"), devices=("!cpu",)),
            Mode("zero", processes=2, sample=WITH_GRAPHS),
            Mode("fsdp", processes=2, sample=WITH_GRAPHS),
            Mode("tensor", processes=2, sample=WITH_GRAPHS),
            Mode("expert", processes=2, sample=EXPERTS),
            Mode("data_tensor", processes=4, sample=WITH_GRAPHS),
            *(Mode(name, processes=2 ** len(roles), sample=OPERATORS) for name, roles in STRATEGIES.items()),
        ),
        key=lambda mode: mode.processes,
    ),
)
_DISTRIBUTED = {mode.name for mode in _MODES if mode.processes > 1 or mode.name in _ONE_RANK}


def _build(case: Case, mode: str, device: str, component: Component | None = None) -> Trainer:
    from .abilities import require_abilities
    from .data_parallel import naming_backend
    from .group import join
    from .modes import MODES
    from .swapped import TRAINERS
    from .swapped_optimizer import WithOptimizer
    from .trainer import TorchTrainer

    mode, is_distributed = _ONE_RANK.get(mode, mode), mode in _DISTRIBUTED
    strategy = MODES["eager" if mode == OWN_COMPILER else mode]
    if is_distributed:
        strategy, device = naming_backend(strategy), join(device, mode)
    require_abilities(case, device)
    if component:
        return TRAINERS.get(component.role, WithOptimizer)(component, case, strategy, device)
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
    supports=("*",),
    open_device=_open_device,
    gather=_gather,
    packages=("torch>=2.10",),
    modes=_MODES,
    declarations=Path(__file__).with_name("declarations.toml"),
)

_AROUND_A_LAYER = ("eager", "checkpointed", "compiled", "ddp", "fsdp")
_MODES_OF_A_COMPONENT: dict[Role, tuple[str, ...]] = {
    "optimizer": ("eager", "ddp"),
    "loss": _AROUND_A_LAYER,
    "attention": _AROUND_A_LAYER,
    "layer": _AROUND_A_LAYER,
    "compile": (OWN_COMPILER,),
}


def swap(
    kind: Kind,
    component: Callable[..., Any],
    *,
    name: str = "",
    state: Mapping[str, Stored | str] | None = None,
    kernel: str = "",
) -> Adapter:
    """The adapter with your own optimizer, layer, loss or compiler in place of PyTorch's.

    Args:
        kind: What it stands for: a class of `conformance.spec`, such as `spec.AdamW`, or "compile".
        component: A function or class. It is given the settings that it names, and no case with others.
        name: For the results. By default it is the component's own.
        state: For each slot or tensor that it keeps in its own way, its name for it or a `Stored`.
        kernel: A glob of an operator or kernel that the profiler has to see in every step.
    """
    return swapped_in(ADAPTER, _build, _MODES_OF_A_COMPONENT, kind, component, name, state, kernel)
