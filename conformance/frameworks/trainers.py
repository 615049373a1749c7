"""Tells whose trainer an object is, without importing either library."""

from typing import Literal


def library_of(trainer: object) -> Literal["transformers", "lightning"] | None:
    kinds = (kind for kind in type(trainer).__mro__ if kind.__name__ == "Trainer")
    packages = {kind.__module__.partition(".")[0] for kind in kinds}
    if "transformers" in packages:
        return "transformers"
    return "lightning" if packages & {"lightning", "pytorch_lightning"} else None
