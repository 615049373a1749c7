"""A `Resumable` that takes and resumes the real checkpoints of copies of a Lightning `Trainer`."""

import copy
import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from conformance.errors import InputError
from conformance.frameworks import feeding, lightning, objects, resumable, trainer_state
from conformance.frameworks.resumable import EPOCH_END, Checkpoint, Resumable, View, Witness
from conformance.frameworks.trees import is_stateful

_REMEDIES = {
    "lost random state": "Lightning saves no random generator: save and restore them in a callback, "
    "at a point where no loader draws its seed between the two",
    "lost scheduler.*epoch end": "Lightning steps ReduceLROnPlateau after it has saved: step it "
    "yourself, in on_validation_epoch_end",
    "lost callbacks": "Lightning saves of a callback only what its state_dict() gives",
}
_SETTINGS = {"only the model": "save_weights_only=True leaves out the optimizer and the scheduler"}
_BY_STEPS = "save with ModelCheckpoint(every_n_train_steps=...)"
_WITHOUT_STATE = {
    "position.*mid-epoch": "Lightning starts a loader again unless it has state_dict() and "
    'load_state_dict(). If you only ever resume at an epoch\'s end, pass skip=["mid-epoch"]',
    "position.*epoch end": "Lightning does not save the generator that shuffles: save it in a callback, "
    "or seed the order by the epoch, as DistributedSampler does",
}
_WITH_STATE = {
    "position.*mid-epoch": "the loader's state has to hold its order and its position. Lightning does not "
    "load that state if configure_optimizers reads estimated_stepping_batches",
    "position.*epoch end": "without max_steps, Lightning does not load a loader's state at an epoch's end: "
    f"seed the order by the epoch that its sampler gets in set_epoch(), or {_BY_STEPS}",
}
_WITH_MAX_STEPS = {
    "position.*epoch end": "with max_steps, Lightning resumes into the epoch that had ended, starts the "
    f"loader once more and, without validation, adds a batch: use max_epochs, or {_BY_STEPS}"
}
_UNTESTED = "loggers, and the library's callbacks that log or stop early"
_VALIDATED = 2  # batches. Validation is kept, as it decides where Lightning saves and how it resumes.


def resumable_of(trainer: Any, model: Any, batches: Any, steps: int) -> Resumable:
    library = lightning.library_of(trainer)
    model, batches = lightning.given(trainer, model, batches)
    datamodule = batches if isinstance(batches, library.LightningDataModule) else None
    loader = None if batches is datamodule else batches
    if loader is not None and not lightning.is_collection(loader):
        loader = feeding.as_loader(loader)
    build = partial(_copy_of, trainer, model, datamodule)
    length, accumulated, is_stateless, savers = _survey(build(), loader, trainer)
    epoch = None if math.isinf(length) else math.ceil(length / accumulated)
    untested = [_UNTESTED, *(() if epoch else ["an epoch's end, as the data has no length"])]
    if epoch and (trainer.max_epochs == 1 or 0 <= trainer.max_steps <= epoch):
        epoch = None
    cut = resumable.shortened(steps, epoch)
    places = resumable.places_in(steps, cut or epoch)
    if cut and not is_stateless:  # the loader would not know that the epoch is over
        places = [place for place in places if place.kind != EPOCH_END]
        untested.append(f"a checkpoint at an epoch's end; that takes an epoch of at most {4 * steps} steps")
    remedies = (_WITHOUT_STATE if is_stateless else _WITH_STATE) | _REMEDIES
    return Resumable(
        build=build,
        train=partial(_train, loader, cut and cut * accumulated, savers),
        places=places,
        view=_view,
        is_trainer=True,
        remedies=remedies | (_WITH_MAX_STEPS if trainer.max_steps > 0 else {}),
        settings=_SETTINGS,
        untested=tuple(untested),
    )


def _copy_of(original: Any, model: Any, datamodule: Any) -> dict[str, Any]:
    run = lightning.copy_of(original, model, datamodule)
    run["trainer"].limit_val_batches = _VALIDATED if original.limit_val_batches else 0
    source = original.fit_loop.epoch_loop.val_loop._data_source  # what it was last validated on
    is_given = model is original.lightning_module and datamodule is None and not source.is_module()
    return run | {"validation": source.instance if is_given else None}


def _survey(run: dict[str, Any], loader: Any, original: Any) -> tuple[float, int, bool, list[Any]]:
    """Fits a copy up to its first step, for an epoch's length and for the callbacks that would save."""
    trainer, library, found = run["trainer"], lightning.library_of(original), []
    callbacks = list(original.callbacks)

    def look(_: None) -> None:
        holders = (*trainer.fit_loop._combined_loader.flattened, trainer.datamodule)
        states = (each.state_dict() for each in holders if is_stateful(each))
        found.append((trainer.num_training_batches, lightning.accumulated(trainer), not any(states)))
        raise library.utilities.exceptions._TunerExitException

    def attached(_: None) -> None:  # the module may bring callbacks of its own
        callbacks.extend(trainer.callbacks)

    with (
        feeding.undone(*_data(run, loader)),
        feeding.after(trainer._callback_connector, "_attach_model_callbacks", attached),
        feeding.after(trainer.fit_loop, "reset", look),
    ):
        lightning.fit(run, loader)
    if not found:
        raise InputError("the Trainer's limits, such as limit_train_batches, leave it nothing to train on")
    savers = [each for each in callbacks if isinstance(each, library.callbacks.ModelCheckpoint)]
    return *found[0], sorted(savers, key=lambda saver: saver.save_weights_only)


def _data(run: dict[str, Any], loader: Any) -> list[object]:
    return [loader, run["validation"], *feeding.data_in(run["model"], run["trainer"].datamodule)]


def _view(run: dict[str, Any]) -> View:
    trainer = run["trainer"]
    data = objects.attributes(trainer.datamodule).items()
    return trainer_state.view(
        trainer,
        [each for each in trainer.callbacks if each is not run.get("saver")],
        vars(lightning.library_of(trainer).LightningModule()).keys() - {"training"},
        model=run["model"],
        optimizers=trainer.optimizers,
        schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
        scaler=getattr(trainer.precision_plugin, "scaler", None),
        progress={"global_step": trainer.global_step, "epoch": trainer.current_epoch},
        datamodule=SimpleNamespace(**{name: held for name, held in data if objects.is_plain(held)}),
    )


def _train(
    loader: Any,
    limit: int | None,
    savers: list[Any],
    run: dict[str, Any],
    checkpoint: Checkpoint | None,
    witness: Witness,
) -> None:
    if "saver" in run:
        run |= _copy_of(run["trainer"], run["model"], run["trainer"].datamodule)
    trainer, library = run["trainer"], lightning.library_of(run["trainer"])
    epoch = trainer.fit_loop.epoch_loop
    if limit:
        trainer.limit_train_batches = limit
        if isinstance(trainer.val_check_interval, int) and trainer.check_val_every_n_epoch:
            trainer.val_check_interval = min(trainer.val_check_interval, limit)
    inputs: list[object] = []
    losses: list[Any] = []
    began: list[int] = []  # the global step before each micro-batch of this step

    def begin(*arguments: Any) -> None:
        witness.begins()
        began.append(trainer.global_step)
        inputs.append(next(iter(arguments[-1].values())))

    def note(output: dict[str, Any], *_: object) -> None:
        if output.get("loss") is not None:
            losses.append(output["loss"])

    def has_stepped() -> bool:
        if len(began) >= lightning.PATIENCE and not run["model"].automatic_optimization:
            raise InputError(f"training_step stepped no optimizer in {len(began)} batches")
        return bool(began) and trainer.global_step != began[0]

    def end(*_: object) -> None:
        if has_stepped():
            if not witness.ends(feeding.total(losses), inputs):
                raise library.utilities.exceptions._TunerExitException
            for each in (inputs, losses, began):
                each.clear()

    def save(path: Path) -> None:
        if savers:
            copy.copy(savers[0])._save_checkpoint(trainer, str(path))
        else:
            trainer.save_checkpoint(path)

    def after_batch(*_: object) -> None:
        counts_steps = bool(savers and savers[0]._every_n_train_steps)
        if has_stepped() and (counts_steps or not trainer.is_last_batch):
            witness.may_save(witness.done + 1, save)

    def after_validation(*_: object) -> None:
        if has_stepped() and savers and not savers[0]._should_save_on_train_epoch_end(trainer):
            witness.may_save(witness.done + 1, save)

    def set_up(_: None) -> None:
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # what it monitors may come from a validation that we were not given
        # As a Checkpoint, it is called just where Lightning's own would be.
        run["saver"] = saver = library.callbacks.Checkpoint()
        saver.on_train_batch_end, saver.on_validation_end = after_batch, after_validation
        saver.on_train_epoch_end = lambda *_: witness.may_save(witness.done, save)
        trainer.callbacks.append(saver)
        witness.may_save(0, save)

    with ExitStack() as stack:
        stack.enter_context(feeding.put_back(*_data(run, loader)))
        for optimization in (epoch.automatic_optimization, epoch.manual_optimization):
            stack.enter_context(feeding.before(optimization, "run", begin))
            stack.enter_context(feeding.after(optimization, "run", note))
        stack.enter_context(feeding.after(trainer._checkpoint_connector, "resume_end", set_up))
        stack.enter_context(feeding.after(epoch, "on_advance_end", end))
        lightning.fit(run, loader, run["validation"], ckpt_path=checkpoint and checkpoint.path)
