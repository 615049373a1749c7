"""TorchRec: sharded embedding tables that update during backward. The framework loads only in the worker."""

from pathlib import Path

from conformance.adapter import Adapter, Mode, Trainer
from conformance.spec import Case

from ..torch import ADAPTER as TORCH
from .missing_features import RANKS, require_support

_SHARDINGS = ("table_wise", "row_wise", "column_wise")
_BAGS = ("bags/*",)

# By name: how the tables are split, which method of the model is compiled, and the sample
_MODES = {
    **{sharding: (sharding, "", _BAGS) for sharding in _SHARDINGS},
    "remedied": ("row_wise", "", _BAGS),
    **{f"{sharding}_compiled": (sharding, "score", _BAGS) for sharding in _SHARDINGS},
    "all_compiled": ("table_wise", "forward", ()),  # opt-in: a known bug stops it before any step
}

# The eager modes get Inductor's cache too, so that one pair of ranks serves them all.
_ENVIRONMENT = next(mode.environment for mode in TORCH.modes if mode.name == "compiled")


def _build(case: Case, mode: str, device: str) -> Trainer:
    sharding, compiled, _ = _MODES[mode]
    require_support(case, sharding)
    from .trainer import TorchRecTrainer

    return TorchRecTrainer(case, sharding, compiled=compiled, remedied=mode == "remedied")


ADAPTER = Adapter(
    name="torchrec",
    build=_build,
    packages=("torchrec>=1.7", "torch"),
    modes=tuple(
        Mode(name, _ENVIRONMENT, processes=RANKS, sample=sample) for name, (*_, sample) in _MODES.items()
    ),
    declarations=Path(__file__).with_name("declarations.toml"),
)
