"""A `Loop` that runs the real `train()` of copies of a Hugging Face `Trainer`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import GradientState
from transformers.trainer_callback import DefaultFlowCallback, ExportableState, TrainerCallback

from conformance.errors import InputError
from conformance.frameworks import feeding
from conformance.frameworks.loop import Loop, Report


class Stop(BaseException):
    """Leaves `train()` at once, since what runs at its end saves files or swaps weights."""


def loop_of(trainer: Any, batches: Iterable[Any] | None = None) -> Loop:
    require_copyable(trainer)
    feed, steps = _draw(trainer, batches)
    clip = trainer.args.max_grad_norm
    settings = {"clip_norm": clip} if clip and clip > 0 else {}
    return Loop(partial(copy_of, trainer), partial(_train, feed), steps, settings)


def require_copyable(trainer: Any) -> None:
    if trainer.model is None:
        raise InputError("the Trainer has no model")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        sharding = "DeepSpeed" if trainer.is_deepspeed_enabled else "FSDP"
        raise InputError(f"a Trainer that uses {sharding} cannot be copied; pass one without it")


def require_end(trainer: Any, length: int | None) -> None:
    if length is None and trainer.args.max_steps <= 0:
        raise InputError("the batches have no length, so the Trainer needs max_steps for its schedule")


def loader_of(trainer: Any, batches: Iterable[Any] | None) -> Any:
    """The trainer's own, or else `batches`."""
    try:
        return trainer.get_train_dataloader()
    except ValueError as error:  # only now, as a subclass may have a loader and no dataset
        if trainer.train_dataset is not None or isinstance(error, InputError):
            raise
        if batches is None:
            raise InputError("the Trainer has no train_dataset; give it one, or pass batches") from None
        return batches


def _draw(trainer: Any, batches: Iterable[Any] | None) -> tuple[feeding.Feed, list[list[Any]]]:
    data = (trainer.train_dataset, trainer.data_collator, batches)
    with feeding.quietly(), feeding.undone(GradientState(), *data):
        loader = loader_of(copy_of(trainer)["trainer"], batches)
        feed = feeding.feed_like(loader)
        require_end(trainer, feed.length)
        accumulated = trainer.args.gradient_accumulation_steps
        with feeding.undone(loader):
            return feed, feeding.first_steps(loader if batches is None else batches, accumulated, feed.length)


def copy_of(original: Any) -> dict[str, Any]:
    accelerator, handler = original.accelerator, original.callback_handler
    # Accelerate's states are views of one dict for the whole process. A copy would be cut off from it.
    states = (accelerator.state, accelerator.gradient_state, original.args.distributed_state)
    states += tuple(
        getattr(original.optimizer, name, None) for name in ("accelerator_state", "gradient_state")
    )
    data = [original.train_dataset, original.eval_dataset, original.processing_class]
    if not isinstance(getattr(original.data_collator, "model", None), torch.nn.Module):
        data.append(original.data_collator)
    prepared = (
        accelerator._models,
        accelerator._optimizers,
        accelerator._schedulers,
        accelerator._dataloaders,
    )
    replaced: list[tuple[object, object]] = [(each, []) for each in (*prepared, accelerator.trackers)]
    replaced += [(handler.train_dataloader, None), (handler.eval_dataloader, None)]
    if original.model_wrapped is not original.model:
        replaced.append((original.model_wrapped, None))
    trainer = feeding.copied(original, (*states, *data, *filter(_reports, handler.callbacks)), replaced)

    # Take off what an earlier training wrapped around them, for the next to wrap them anew.
    model = trainer.model_wrapped = trainer.model
    vars(model).pop("_is_accelerate_prepared", None)
    if "_original_forward" in vars(model):
        model.forward = vars(model).pop("_original_forward")
    while isinstance(trainer.optimizer, AcceleratedOptimizer):
        trainer.optimizer = trainer.optimizer.optimizer

    trainer.model_init = None  # it has made the model, and would now replace the one handed out
    trainer.accelerator.free_memory = feeding.nothing  # nothing to free, and it collects garbage for long
    trainer._maybe_log_save_evaluate = feeding.nothing  # whatever the arguments or a callback ask for
    trainer.callback_handler.callbacks = [c for c in trainer.callback_handler.callbacks if not _reports(c)]
    for name in ("auto_find_batch_size", "eval_on_start", "load_best_model_at_end", "push_to_hub"):
        setattr(trainer.args, name, False)
    return {"model": model, "trainer": trainer}


def _reports(callback: object) -> bool:
    """All of the library's callbacks but one log, save or wait for an evaluation."""
    kinds = set(type(callback).__mro__) - {TrainerCallback, DefaultFlowCallback, ExportableState}
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def _train(feed: feeding.Feed, run: dict[str, Any], batches: Iterator[Any], report: Report) -> None:
    trainer = run["trainer"]
    losses: list[torch.Tensor] = []

    def note(_: None, loss: torch.Tensor, **__: object) -> None:
        losses.append(loss.detach() / trainer.accelerator.gradient_accumulation_steps)  # as it divides

    def finish(*_: object, **__: object) -> None:
        loss = feeding.total(losses)
        losses.clear()
        if not report(loss):
            raise Stop

    trainer.get_train_dataloader = lambda: replace(feed, steps=batches)
    with (
        feeding.quietly() as trainer.args.output_dir,
        patch.dict(vars(GradientState())),
        feeding.after(trainer.accelerator, "backward", note),
        feeding.after(trainer.callback_handler, "on_step_end", finish),
        suppress(Stop),
    ):
        trainer.train()
