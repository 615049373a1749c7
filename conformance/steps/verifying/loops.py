"""Makes a `Loop` of the arguments of `verify_step`, and finds the framework that runs it."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from conformance import frameworks
from conformance.errors import InputError, require_arguments
from conformance.frameworks.loop import BATCHES, Loop, stepping
from conformance.frameworks.rollback import rolled_back
from conformance.frameworks.running import Lent, Runner
from conformance.frameworks.trainers import library_of
from conformance.tensors.arrays import is_array, is_instance, loaded


def loop_of(
    trainer: object,
    build: Callable[[], Any] | None,
    step: Callable[[Any, Any], object] | None,
    batches: Any,
    model: object,
) -> tuple[Loop, tuple[object, ...]]:
    """With the user's own functions, whose surroundings have to be put back after each call."""
    if isinstance(batches, Mapping | str):
        raise InputError(
            f"batches is a {type(batches).__name__}; give a list of batches, as in batches=[batch]"
        )
    if trainer is not None and build is None and step is None:
        library = library_of(trainer)
        if library == "transformers" and model is None:
            return frameworks.hf_trainer.loop_of(trainer, batches), ()
        if library == "lightning":
            return frameworks.lightning.loop_of(trainer, model, batches), ()
    if trainer is not None or model is not None or build is None or step is None or batches is None:
        trainers = "a Hugging Face Trainer; or a Lightning Trainer and model="
        raise InputError(f"verify_step takes build=, step= and batches=; or {trainers}")
    require_arguments("build", build)
    require_arguments("step", step, "run", "batch")
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise InputError(f"batches is a {type(batches).__name__}; give a list of batches, or a loader")
    generators = (getattr(each, "generator", None) for each in (batches, getattr(batches, "sampler", None)))
    with rolled_back(*generators):
        if not (first := list(islice(batches, BATCHES))):
            raise InputError("batches is empty")
    return Loop(build, stepping(step), first), (build, step)


def runner_for(run: object, loop: Loop, lent: Lent) -> Runner:
    if not (loaded("torch") or loaded("jax")):
        raise InputError("verify_step checks PyTorch and JAX steps, and neither has been imported")
    if not loaded("torch") or (loaded("jax") and _is_of_jax(run)):
        return frameworks.jax.runner.JaxRunner(loop, lent)
    return frameworks.torch.runner.TorchRunner(loop, lent)


def _is_of_jax(run: object) -> bool:
    with rolled_back(run) as held:
        if any(is_instance(each, "torch", "Tensor") for each in held):
            return False
        return any(map(is_array, held)) or bool(frameworks.jax.state.state_of(run))
