"""A `Resumable` that takes and resumes the real checkpoints of copies of a Hugging Face `Trainer`."""

import io
from contextlib import redirect_stderr, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.state import GradientState
from transformers.trainer_callback import ExportableState

from conformance.errors import InputError
from conformance.frameworks import feeding, hf_trainer, resumable, trainer_state
from conformance.frameworks.resumable import Checkpoint, Resumable, View, Witness

_UNTESTED = "evaluation, and the library's callbacks that log or stop early"
_SETTINGS = {
    "position": "ignore_data_skip=True starts the epoch again",
    "lost": "save_only_model=True leaves out the optimizer, the scheduler and the random state",
    "lost callbacks": "without restore_callback_states_from_checkpoint=True no callback is restored",
}
_REMEDIES = {
    "position": "the Trainer draws its first batches before it restores the random generators, and restores "
    "none of a dataset, a collator or a worker: seed their draws by the example, and leave the order to the "
    "Trainer's sampler",
    "lost callbacks": "the Trainer saves a callback only if it is an ExportableState, and only its state()",
    "lost parameters": "the Trainer passes over weights that it saved under other names, as a mixture of "
    "experts has: have _save() call save_pretrained(save_original_format=False)",
    "lost trainer": "the Trainer does not save the attributes of a subclass",
}


def resumable_of(trainer: Any, batches: Any, steps: int) -> Resumable:
    hf_trainer.require_copyable(trainer)
    batches = None if batches is None else feeding.as_loader(batches)
    epoch, total = _lengths(trainer, batches)
    untested = (_UNTESTED, *(() if epoch else ["an epoch's end, as the data has no length"]))
    epoch = epoch if epoch and total > epoch else None
    cut = resumable.shortened(steps, epoch)
    settings = _settings(trainer)
    return Resumable(
        build=partial(hf_trainer.copy_of, trainer),
        train=partial(_train, batches, cut),
        places=resumable.places_in(steps, cut or epoch),
        view=_view,
        is_trainer=True,
        remedies={pattern: text for pattern, text in _REMEDIES.items() if pattern not in settings},
        settings=settings,
        untested=untested,
    )


def _lengths(original: Any, batches: Any) -> tuple[int | None, int]:
    """Of an epoch and of the training, in steps."""
    trainer = hf_trainer.copy_of(original)["trainer"]
    with feeding.quietly(), feeding.undone(GradientState(), *_data(trainer, batches)):
        loader = hf_trainer.loader_of(trainer, batches) if batches is None else batches
    if (length := feeding.feed_like(loader).length) == 0:
        raise InputError("the Trainer's data gives no batches")
    hf_trainer.require_end(trainer, length)
    values = trainer.set_initial_training_values(trainer.args, loader)
    return length and values[1], values[-1]


def _data(trainer: Any, batches: Any) -> tuple[object, ...]:
    return trainer.train_dataset, trainer.data_collator, batches


def _settings(trainer: Any) -> dict[str, str]:
    args = trainer.args
    is_exported = any(isinstance(each, ExportableState) for each in trainer.callback_handler.callbacks)
    is_unrestored = is_exported and not args.restore_callback_states_from_checkpoint
    applies = {
        "position": args.ignore_data_skip,
        "lost": args.save_only_model,
        "lost callbacks": is_unrestored,
    }
    return {pattern: text for pattern, text in _SETTINGS.items() if applies[pattern]}


def _view(run: dict[str, Any]) -> View:
    trainer = run["trainer"]
    return trainer_state.view(
        trainer,
        trainer.callback_handler.callbacks,
        model=trainer.model,
        optimizer=trainer.optimizer,
        scheduler=trainer.lr_scheduler,
        scaler=trainer.accelerator.scaler,
        progress={"global_step": trainer.state.global_step},
    )


def _train(
    batches: Any, cut: int | None, run: dict[str, Any], checkpoint: Checkpoint | None, witness: Witness
) -> None:
    if "used" in run:
        run |= hf_trainer.copy_of(run["trainer"])
    run["used"], trainer = True, run["trainer"]
    args, handler = trainer.args, trainer.callback_handler
    inputs: list[object] = []
    losses: list[torch.Tensor] = []

    def begin(_: object, batch: object, *__: object, **___: object) -> None:
        witness.begins()
        inputs.append(batch)

    def end(*_: object, **__: object) -> None:
        if not witness.ends(feeding.total(losses), inputs):
            raise hf_trainer.Stop
        inputs.clear()
        losses.clear()

    def save_at_start(path: Path) -> None:
        args.output_dir = str(path)
        trainer._save_checkpoint(trainer.model_wrapped, None)
        trainer.control = handler.on_save(args, trainer.state, trainer.control)

    def may_save(*arguments: object, **keywords: object) -> None:
        def save(path: Path) -> None:
            args.output_dir, control = str(path), trainer.control
            control.should_log, control.should_evaluate, control.should_save = False, False, True
            type(trainer)._maybe_log_save_evaluate(trainer, *arguments, **keywords)

        # An epoch's last step comes here twice, before on_epoch_end and after it.
        calls.append(witness.done)
        if args.save_strategy == "steps" or trainer.state.epoch % 1 or calls.count(witness.done) > 1:
            witness.may_save(witness.done, save)

    calls: list[int] = []
    trainer._maybe_log_save_evaluate = may_save
    if batches is not None:
        trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(batches)
    with (
        feeding.quietly() as args.output_dir,
        redirect_stderr(io.StringIO()),  # a save draws a progress bar
        patch.dict(vars(GradientState())),
        feeding.put_back(GradientState(), *_data(trainer, batches)),
        _cut_to(trainer, cut),
        feeding.before(trainer, "training_step", begin),
        feeding.after(trainer, "training_step", lambda loss, *_, **__: losses.append(loss.detach())),
        feeding.after(handler, "on_train_begin", lambda *_: witness.may_save(0, save_at_start)),
        feeding.after(handler, "on_step_end", end),
        suppress(hf_trainer.Stop),
    ):
        trainer.train(checkpoint and str(checkpoint.path / f"checkpoint-{checkpoint.step}"))


def _cut_to(trainer: Any, steps: int | None) -> Any:
    """Ends each epoch after so many steps. The loader and the schedule stay as they are."""
    real = trainer.set_initial_training_values

    def values(*arguments: object) -> list[int]:
        found = list(real(*arguments))
        if steps:
            found[1], found[5] = steps, steps * trainer.args.gradient_accumulation_steps
        return found

    return patch.object(trainer, "set_initial_training_values", values)
