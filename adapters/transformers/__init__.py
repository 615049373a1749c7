"""transformers' own decoders, in the PyTorch adapter's loop. The frameworks load only in the worker."""

from pathlib import Path

from conformance.adapter import Adapter, Mode, Trainer, Unsupported
from conformance.spec import Case

from ..torch import ADAPTER as TORCH
from .modes import MODES
from .recognition import recognised


def _build(case: Case, mode: str, device: str) -> Trainer:
    decoder, way = recognised(case), MODES[mode]
    if "experts_implementation" in way.options and not decoder.sizes.experts:
        raise Unsupported("the model has no experts")
    from .trainer import TransformersTrainer

    return TransformersTrainer(case, decoder, way, device)


ADAPTER = Adapter(
    name="transformers",
    build=_build,
    supports=TORCH.supports,  # the loop is PyTorch's, and `recognised` refuses every other model and loss
    open_device=TORCH.open_device,
    packages=("transformers>=5.27", "peft", *TORCH.packages),
    modes=tuple(Mode(name, sample=way.sample) for name, way in MODES.items()),
    declarations=Path(__file__).with_name("declarations.toml"),
)
