"""A `Loop` that runs the real `fit()` of copies of a Lightning `Trainer`, under either of its two names."""

import importlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from conformance.errors import InputError
from conformance.frameworks import feeding, random_state
from conformance.frameworks.loop import Loop, Report
from conformance.tensors.arrays import is_instance

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
PATIENCE = 1000  # micro-batches in manual optimisation without an optimizer's step
# These log, save, wait for a validation or the clock, or run trainings of their own.
_DROPPED = (
    "BasePredictionWriter",
    "BatchSizeFinder",
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "LearningRateFinder",
    "LearningRateMonitor",
    "ModelSummary",
    "ProgressBar",
    "ThroughputMonitor",
    "Timer",
)


def loop_of(trainer: Any, model: Any = None, batches: Any = None) -> Loop:
    model, batches = given(trainer, model, batches)
    feed, steps, datamodule, model = _draw(trainer, model, batches)
    clip = trainer.gradient_clip_val
    name = "clip_value" if trainer.gradient_clip_algorithm == "value" else "clip_norm"
    settings = {name: clip} if clip and clip > 0 else {}
    return Loop(partial(copy_of, trainer, model, datamodule), partial(_train, feed), steps, settings)


def given(trainer: Any, model: Any, batches: Any) -> tuple[Any, Any]:
    """The module and the data, which is None if the module has its own loader."""
    library = library_of(trainer)
    model = trainer.lightning_module if model is None else getattr(model, "_orig_mod", model)  # if compiled
    if model is None:
        raise InputError("the Trainer has no model yet; pass the LightningModule as model")
    if not isinstance(model, library.LightningModule):
        raise InputError(f"model must be a {library.__name__}.LightningModule, not {type(model).__name__}")
    if not isinstance(trainer.strategy, library.strategies.SingleDeviceStrategy):
        strategy = type(trainer.strategy).__name__
        raise InputError(f"{strategy} runs in several processes; pass a Trainer for one device")
    if batches is None and model is trainer.lightning_module:
        batches = trainer.fit_loop._data_source.instance  # what it was last fitted on
    if batches is None or batches is model:
        if type(model).train_dataloader is library.LightningModule.train_dataloader:
            raise InputError("the module has no train_dataloader; pass a loader or a data module as batches")
        batches = None
    return model, batches


def library_of(trainer: Any) -> Any:
    for package in _PACKAGES:
        if is_instance(trainer, package, "Trainer"):
            return importlib.import_module(package)
    raise InputError(f"{type(trainer).__name__} is not a Lightning Trainer")


def _draw(original: Any, model: Any, batches: Any) -> tuple[feeding.Feed, list[list[Any]], Any, Any]:
    """Fits a copy up to where it asks for its loader, which may need `prepare_data` and `setup` first."""
    library = library_of(original)
    is_module = isinstance(batches, library.LightningDataModule)
    run = copy_of(original, model, batches if is_module else None)
    trainer, drawn = run["trainer"], []
    source = trainer.fit_loop._data_source
    own_loader = source.dataloader

    def draw() -> None:
        loader = own_loader() if is_module or batches is None else batches
        with feeding.undone(loader):
            feed, micro_batches = _opened(library, loader)
            drawn.append((feed, feeding.first_steps(micro_batches, accumulated(trainer), feed.length)))
        raise library.utilities.exceptions._TunerExitException

    source.dataloader = draw
    if (datamodule := trainer.datamodule) is not None:
        datamodule.teardown = feeding.nothing
    with random_state.preserved():
        fit(run)
    if not drawn:
        raise InputError("the Trainer's limits, such as limit_train_batches, leave it nothing to train on")
    if datamodule is not None:  # it is set up now, and its copies are kept for their hooks on batches
        datamodule.trainer, datamodule.prepare_data, datamodule.setup = None, feeding.nothing, feeding.nothing
    if (grown := run["model"]).state_dict().keys() != model.state_dict().keys():
        # Layers that are made only in `fit` must be there before a trial widens or moves them.
        grown.trainer, grown.prepare_data, grown.setup = None, feeding.nothing, feeding.nothing
        grown.configure_model, model = feeding.nothing, grown
    return *drawn[0], datamodule, model


def is_collection(loader: Any) -> bool:
    """Lightning joins a collection of loaders. Any other list is taken to hold batches."""
    parts = loader if isinstance(loader, list | tuple) else ()
    return isinstance(loader, dict) or any(isinstance(part, DataLoader) for part in parts)


def _opened(library: Any, loader: Any) -> tuple[feeding.Feed, Any]:
    if is_collection(loader):
        loader = library.utilities.CombinedLoader(loader, "max_size_cycle")
    if not isinstance(loader, library.utilities.CombinedLoader):
        return feeding.feed_like(loader), loader
    micro_batches = (batch for batch, _, _ in loader)  # starts a pass now, before which it has no length
    return feeding.feed_like(loader), micro_batches


def accumulated(trainer: Any) -> int:
    for callback in trainer.callbacks:
        if isinstance(callback, library_of(trainer).callbacks.GradientAccumulationScheduler):
            return int(callback.get_accumulate_grad_batches(0))
    return int(trainer.accumulate_grad_batches)


def copy_of(original: Any, model: Any, datamodule: Any) -> dict[str, Any]:
    library, strategy = library_of(original), original.strategy
    shared = [callback for callback in original.callbacks if _is_dropped(library, callback)]
    replaced: list[tuple[object, object]] = [
        (original.fit_loop, None),
        (original.profiler, library.profilers.PassThroughProfiler()),
        (strategy._lightning_optimizers, []),
        *((logger, library.loggers.logger.DummyLogger()) for logger in original.loggers),
    ]
    if strategy.lightning_module is not model:
        replaced += [(strategy.lightning_module, None), (strategy.optimizers, [])]
        replaced.append((strategy.lr_scheduler_configs, []))
    if original.datamodule is not datamodule:
        replaced.append((original.datamodule, None))
    if datamodule is not None:
        shared += [held for held in vars(datamodule).values() if isinstance(held, torch.Tensor | np.ndarray)]
        if datamodule.trainer is not original:
            replaced.append((datamodule.trainer, None))
    trainer, model, datamodule = feeding.copied((original, model, datamodule), shared, replaced)

    # New loops count from zero, as those of a finished training would not take another step.
    loop = original.fit_loop
    trainer.fit_loop = type(loop)(trainer, min_epochs=loop.min_epochs, max_epochs=loop.max_epochs)
    trainer.fit_loop.epoch_loop = type(loop.epoch_loop)(trainer, original.min_steps, original.max_steps)
    trainer.datamodule = datamodule
    trainer.limit_val_batches = trainer.num_sanity_val_steps = trainer.log_every_n_steps = 0
    _drop_callbacks(trainer)
    return {"model": model, "trainer": trainer}


def _is_dropped(library: Any, callback: object) -> bool:
    return isinstance(callback, tuple(getattr(library.callbacks, name, ()) for name in _DROPPED))


def _drop_callbacks(trainer: Any) -> None:
    library = library_of(trainer)
    trainer.callbacks = [callback for callback in trainer.callbacks if not _is_dropped(library, callback)]


def fit(run: dict[str, Any], *loaders: Any, ckpt_path: object = None) -> None:
    trainer = run["trainer"]
    with (
        feeding.quietly() as trainer._default_root_dir,
        feeding.after(
            trainer._callback_connector, "_attach_model_callbacks", lambda _: _drop_callbacks(trainer)
        ),
    ):
        trainer.fit(run["model"], *loaders, datamodule=trainer.datamodule, ckpt_path=ckpt_path)


def _train(feed: feeding.Feed, run: dict[str, Any], batches: Iterator[Any], report: Report) -> None:
    trainer, model = run["trainer"], run["model"]
    epoch, earlier = trainer.fit_loop.epoch_loop, list(trainer.optimizers)
    losses: list[torch.Tensor] = []
    events: list[str] = []  # of manual optimisation, since the last report

    def set_up(*_: object) -> None:
        _carry_state(earlier, trainer.optimizers)
        run["optimizers"] = trainer.optimizers
        run["schedulers"] = [config.scheduler for config in trainer.lr_scheduler_configs]
        for config in trainer.lr_scheduler_configs:
            config.strict = False  # what it monitors may come from validation
        if not model.automatic_optimization:
            for optimizer in trainer.optimizers:
                optimizer.register_step_post_hook(lambda *_: events.append("step"))

    def note_output(output: dict[str, Any], *_: object) -> None:
        if output.get("loss") is None:
            return
        if model.automatic_optimization:  # already divided for accumulation, and not yet scaled
            losses.append(output["loss"])
        else:
            events.append("loss")

    def note_backward(_: object, loss: torch.Tensor, *__: object, **___: object) -> None:
        if not model.automatic_optimization:
            losses.append(loss.detach())
            events.append("late backward" if "step" in events else "backward")

    def finish(*_: object) -> None:
        if model.automatic_optimization:
            is_finished, is_one_loss = not epoch._should_accumulate(), True
        else:  # losses from before and after a step, as a GAN has, do not add up to one
            is_finished, is_one_loss = "step" in events, "loss" in events and "late backward" not in events
            events.append("batch")
            if not is_finished and events.count("batch") >= PATIENCE:
                raise InputError(f"training_step stepped no optimizer in {PATIENCE} batches")
        if is_finished:
            loss = feeding.total(losses) if is_one_loss else None
            losses.clear()
            events.clear()
            if not report(loss):  # the tuner's way out skips the hooks that save files or swap weights
                raise library_of(trainer).utilities.exceptions._TunerExitException

    trainer.fit_loop._data_source.dataloader = lambda: replace(feed, steps=batches)
    with (
        feeding.after(trainer.strategy, "setup_optimizers", set_up),
        feeding.after(trainer.strategy, "backward", note_backward),
        feeding.after(epoch.automatic_optimization, "run", note_output),
        feeding.after(epoch.manual_optimization, "run", note_output),
        feeding.after(epoch, "on_advance_end", finish),  # after the module's own hooks, unlike a callback
    ):
        fit(run)


def _carry_state(earlier: list[Any], optimizers: list[Any]) -> None:
    """Every `fit` makes new optimizers."""
    for old, new in zip(earlier, optimizers, strict=False):
        if type(old) is type(new) and old.state:
            parameters = [parameter for group in new.param_groups for parameter in group["params"]]
            new.state.update({each: old.state[each] for each in parameters if each in old.state})
            new.load_state_dict(new.state_dict())  # casts the state to the parameters' format
