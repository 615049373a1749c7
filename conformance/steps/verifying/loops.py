"""Makes a `Loop` of the arguments of `verify_step`."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from conformance import frameworks
from conformance.errors import InputError, require_arguments
from conformance.frameworks.loop import BATCHES, Loop, stepping
from conformance.tensors.arrays import loaded


def loop_of(
    trainer: object,
    build: Callable[[], Any] | None,
    step: Callable[[Any, Any], object] | None,
    batches: Any,
    model: object,
) -> tuple[Loop, tuple[object, ...]]:
    """With the user's own functions, whose surroundings have to be put back after each call."""
    if not loaded("torch"):
        raise InputError("verify_step checks PyTorch steps, and torch has not been imported")
    if isinstance(batches, Mapping | str):
        raise InputError(
            f"batches is a {type(batches).__name__}; give a list of batches, as in batches=[batch]"
        )
    if trainer is not None and build is None and step is None:
        packages = {
            kind.__module__.partition(".")[0] for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"
        }
        if "transformers" in packages and model is None:
            return frameworks.hf_trainer.loop_of(trainer, batches), ()
        if packages & {"lightning", "pytorch_lightning"}:
            return frameworks.lightning.loop_of(trainer, model, batches), ()
    if trainer is not None or model is not None or build is None or step is None or batches is None:
        trainers = "a Hugging Face Trainer; or a Lightning Trainer and model="
        raise InputError(f"verify_step takes build=, step= and batches=; or {trainers}")
    require_arguments("build", build)
    require_arguments("step", step, "run", "batch")
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise InputError(f"batches is a {type(batches).__name__}; give a list of batches, or a loader")
    generators = (getattr(each, "generator", None) for each in (batches, getattr(batches, "sampler", None)))
    with frameworks.torch.rollback.rolled_back(*generators):
        if not (first := list(islice(batches, BATCHES))):
            raise InputError("batches is empty")
    return Loop(build, stepping(step), first), (build, step)
