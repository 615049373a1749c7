"""torch's dropout, and the mask that it drew."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from conformance import spec


class Dropout(nn.Module):
    def __init__(self, layer: spec.Dropout) -> None:
        super().__init__()
        self.spec = layer
        self.kept = torch.empty(0)  # in the last forward pass

    def forward(self, x: Tensor) -> Tensor:
        # A zero would not show whether it was kept, so a one stands in for it, with the same gradient.
        is_zero = x == 0
        y = self.drop(x + is_zero)
        self.kept = y != 0
        return y - y.detach() * is_zero

    def drop(self, x: Tensor) -> Tensor:
        if self.spec.whole_examples:  # which are the channels of one signal
            return functional.dropout1d(x.reshape(len(x), -1), self.spec.rate).view_as(x)
        return functional.dropout(x, self.spec.rate)


class Generator:
    """A device's default generator, as a part of a checkpoint."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def state_dict(self) -> dict[str, Tensor]:
        if self.device.type == "cpu":
            return {"state": torch.get_rng_state()}
        return {"state": torch.get_device_module(self.device).get_rng_state(self.device)}

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        if self.device.type == "cpu":
            torch.set_rng_state(saved["state"])
        else:
            torch.get_device_module(self.device).set_rng_state(saved["state"], self.device)
