"""JAX, on Flax and Optax. The framework loads only in the worker."""

import os
from functools import partial
from pathlib import Path

from conformance.adapter import Adapter, Mode, Trainer
from conformance.spec import PRECISIONS, Case

from ..components import Stored
from ..mode_samples import OPERATORS, REPRESENTATIVE, STRATEGIES
from ..products import FOR_TENSOR_CORES
from .swapping import swap

__all__ = ["ADAPTER", "Stored", "swap"]


def _build(case: Case, mode: str, device: str) -> Trainer:
    from .device import require_dtype
    from .trainer import JaxTrainer

    require_dtype(device, PRECISIONS[case.precision].weights)
    return JaxTrainer(case, mode, device)


def _open_device(device: str) -> str:
    from .device import open_device

    return open_device(device)


# Every mode has the same environment, so one worker serves them all.
_mode = partial(Mode, environment={"JAX_NUM_CPU_DEVICES": "4", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
_DETERMINISTIC = _mode.keywords["environment"] | {
    "XLA_FLAGS": f"--xla_gpu_deterministic_ops=true {os.environ.get('XLA_FLAGS', '')}"
}
_SLOW = ("eager", "remat", "data", "fsdp", "tensor", "shard_map")
_REMEDIED = ("rmsprop/*", "adafactor/*", "*/large-mean", "scaler/sgd/*", "float64/*")

ADAPTER = Adapter(
    name="jax",
    build=_build,
    open_device=_open_device,
    packages=("jax>=0.9.2", "flax>=0.12.6", "optax>=0.2.8"),
    modes=(
        _mode("jit"),
        _mode("remedied", sample=_REMEDIED),
        _mode("tf32", devices=("cuda",), sample=FOR_TENSOR_CORES),
        _mode("ieee", devices=("cuda", "tpu")),
        Mode("deterministic", _DETERMINISTIC, devices=("cuda",), sample=(*REPRESENTATIVE, "kernel/*")),
        *(_mode(name, sample=REPRESENTATIVE) for name in _SLOW),
        *(_mode(name, sample=OPERATORS) for name in STRATEGIES),
    ),
    declarations=Path(__file__).with_name("declarations.toml"),
)
