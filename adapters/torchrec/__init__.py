"""TorchRec: sharded embedding tables that update during backward. The framework loads only in the worker."""

from conformance.adapter import Adapter, Mode, Trainer
from conformance.spec import Case

from ..torch import ADAPTER as TORCH
from .lacks import require_support

_SHARDINGS = ("table_wise", "row_wise", "column_wise")

# The eager modes get Inductor's cache too, so that one pair of ranks serves all six.
_ENVIRONMENT = next(mode.environment for mode in TORCH.modes if mode.name == "compiled")


def _build(case: Case, mode: str, device: str) -> Trainer:
    require_support(case)
    from .trainer import TorchRecTrainer

    sharding = mode.removesuffix("_compiled")
    return TorchRecTrainer(case, sharding, compiled=mode != sharding)


ADAPTER = Adapter(
    name="torchrec",
    build=_build,
    packages=("torchrec", "torch"),
    modes=tuple(
        Mode(sharding + suffix, _ENVIRONMENT, processes=2, sample=("bags/*",))
        for suffix in ("", "_compiled")
        for sharding in _SHARDINGS
    ),
)
