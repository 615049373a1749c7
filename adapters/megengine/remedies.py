"""The mode `remedied`: the eager step, with the remedies that declarations.toml names."""

from pathlib import Path

import megengine
import megengine.functional as F
import megengine.module as M
from megengine import Tensor, amp

from conformance.spec import Batch, Case, State, StepResult

from .model import convertible
from .optimizers import live_slots
from .trainer import MegEngineTrainer

_NO_FP16 = M.MaxPool2d, M.AvgPool2d, M.AdaptiveAvgPool2d, M.MultiHeadAttention, M.LSTM
_CHANNELS_LAST = M.Conv2d, M.BatchNorm2d


class RemediedTrainer(MegEngineTrainer):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        for module in self.network.modules():
            if case.precision == "fp16-autocast" and isinstance(module, _NO_FP16):
                module.register_forward_pre_hook(lambda _, xs: tuple(x.astype("float32") for x in xs))
                module.register_forward_hook(
                    lambda _, __, y: y if isinstance(y, tuple) else y.astype("float16")
                )
        for module in convertible(self.network):
            if case.layout == "channels-last" and isinstance(module, _CHANNELS_LAST):
                module.register_forward_pre_hook(_tagged)

    def _convert(self) -> None:
        """Not yet."""

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._convert_last()

    def train_step(self, batch: Batch) -> StepResult:
        usual, megengine.config.async_level = megengine.config.async_level, 0
        try:
            return super().train_step(batch)
        finally:
            megengine.config.async_level = usual  # the worker goes on to other modes

    def load(self, folder: Path) -> None:
        super().load(folder)
        self._convert_last()

    def _convert_last(self) -> None:
        if self.case.layout != "channels-last":
            return
        for module in convertible(self.network):
            if isinstance(module, _CHANNELS_LAST):
                amp.convert_module_format(module)
        for slots in live_slots(self.optimizer, self.trainable).values():
            for name, slot in slots.items():
                if self.trainable[name].format == "nhwc":
                    amp.convert_tensor_format(slot)

    def _to_unscale(self) -> list[Tensor]:
        return [param for param in self.trainable.values() if param.grad is not None]


def _tagged(_: M.Module, inputs: tuple[Tensor]) -> Tensor:
    image = F.copy(inputs[0])  # setting the format changes a tensor in place
    image.format = "nhwc"
    return image
