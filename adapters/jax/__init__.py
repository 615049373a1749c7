"""JAX, on Flax and Optax. The framework loads only in the worker."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

from conformance.adapter import Adapter, Mode, Trainer
from conformance.spec import PRECISIONS, Case

from ..chunks import require_head
from ..components import OWN_COMPILER, Component, Kind, Role, Stored, swapped_in
from ..mode_samples import EXPERTS, HEADS, OPERATORS, STRATEGIES, WITH_GRAPHS
from ..products import FOR_TENSOR_CORES

__all__ = ["ADAPTER", "Stored", "swap"]


def _build(case: Case, mode: str, device: str, component: Component | None = None) -> Trainer:
    from .device import require_dtype
    from .fp8 import require_plain_passes
    from .swapped import Swapped
    from .trainer import JaxTrainer

    require_dtype(device, PRECISIONS[case.precision].weights)
    if mode == "chunked_loss":
        require_head(case)
    require_plain_passes(case, mode)
    return Swapped(component, case, device) if component else JaxTrainer(case, mode, device)


def _open_device(device: str) -> str:
    from .device import open_device

    return open_device(device)


# All but `deterministic` have the same environment, so one worker serves them.
_mode = partial(Mode, environment={"JAX_NUM_CPU_DEVICES": "4", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
_DETERMINISTIC = _mode.keywords["environment"] | {
    "XLA_FLAGS": f"--xla_gpu_deterministic_ops=true {os.environ.get('XLA_FLAGS', '')}"
}
_SLOW = ("eager", "remat", "data", "fsdp", "tensor", "shard_map")
_REMEDIED = ("rmsprop/*", "adafactor/*", "*/large-mean", "scaler/sgd/*", "*float64*", "resize/cubic")

ADAPTER = Adapter(
    name="jax",
    build=_build,
    supports=("*",),
    open_device=_open_device,
    packages=("jax>=0.9.2", "flax>=0.12.6", "optax>=0.2.8"),
    modes=(
        _mode("jit"),
        _mode("remedied", sample=_REMEDIED),
        _mode("tf32", devices=("cuda",), sample=FOR_TENSOR_CORES),
        _mode("ieee", devices=("cuda", "tpu")),
        Mode("deterministic", _DETERMINISTIC, devices=("cuda",), sample=(*WITH_GRAPHS, "kernel/*")),
        *(_mode(name, sample=WITH_GRAPHS) for name in _SLOW),
        _mode("chunked_loss", sample=HEADS),
        _mode("expert", sample=EXPERTS),
        *(_mode(name, sample=OPERATORS) for name in STRATEGIES),
    ),
    declarations=Path(__file__).with_name("declarations.toml"),
)

_MODES_OF_A_COMPONENT: dict[Role, tuple[str, ...]] = dict.fromkeys(get_args(Role), ("jit",))
_MODES_OF_A_COMPONENT["compile"] = (OWN_COMPILER,)


def swap(
    kind: Kind,
    component: Callable[..., Any],
    *,
    name: str = "",
    state: Mapping[str, Stored | str] | None = None,
    kernel: str = "",
) -> Adapter:
    """The adapter with your own optimizer, layer, loss or compiler in place of JAX's.

    Args:
        kind: What it stands for: a class of `conformance.spec`, such as `spec.AdamW`, or "compile".
        component: A function or class. It is given the settings that it names, and no case with others.
        name: For the results. By default it is the component's own.
        state: For each slot or tensor that it keeps in its own way, its name for it or a `Stored`.
        kernel: A glob of a primitive, jitted function or named scope that the compiled program has to run.
    """
    return swapped_in(ADAPTER, _build, _MODES_OF_A_COMPONENT, kind, component, name, state, kernel)
