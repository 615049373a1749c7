"""Running under torchrun, which starts this command once for each rank."""

import os
from dataclasses import dataclass

from conformance.adapter import Adapter, Mode
from conformance.errors import InputError


@dataclass(frozen=True)
class Launch:
    rank: int
    ranks: int

    def fits(self, mode: Mode) -> bool:
        return mode.processes > 1 and self.ranks % mode.processes == 0

    def require(self, adapter: Adapter, mode: Mode) -> None:
        if adapter.gather is None:
            raise InputError(f"the {adapter.name} backend does not run under torchrun")
        if mode.processes == 1:
            raise InputError(f"the mode {mode.name} is not distributed; under torchrun, name one that is")
        if not self.fits(mode):
            raise InputError(
                f"the mode {mode.name} needs a multiple of {mode.processes} ranks, not {self.ranks}"
            )


def current_launch() -> Launch | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return Launch(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
