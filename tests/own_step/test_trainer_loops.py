"""A trainer's `Loop` trains as the trainer does, and leaves the trainer alone."""

import gc
import itertools
import weakref

import pytest

from conformance import frameworks
from conformance.errors import InputError
from conformance.frameworks import random_state

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader


def train(loop, steps=3, run=None):
    run, losses = run or loop.build(), []
    with random_state.preserved():
        loop.train(
            run, itertools.cycle(loop.batches), lambda loss: losses.append(loss) or len(losses) < steps
        )
    return run, losses


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_freed(loop):
    parameters = [weakref.ref(parameter) for parameter in train(loop, 1)[0]["model"].parameters()]
    gc.collect()
    assert all(parameter() is None for parameter in parameters)


class Decaying(torch.optim.SGD):
    """A plain deep copy loses its attribute."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        self.keep = 0.99

    def step(self, closure=None):
        self.param_groups[0]["params"][0].data.mul_(self.keep)
        return super().step(closure)


# Hugging Face


@pytest.fixture
def hf():
    pytest.importorskip("accelerate")
    yield pytest.importorskip("transformers")
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def hf_trainer(hf, tmp_path, monkeypatch):
    monkeypatch.setattr("accelerate.utils.memory.clear_device_cache", lambda **_: None)  # slow
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")

    def llama():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=16, **sizes))

    class Subclass(hf.Trainer):
        def compute_loss(self, model, inputs, **keywords):
            return 3 * super().compute_loss(model, inputs, **keywords)

        def create_optimizer(self):
            self.optimizer = self.optimizer or Decaying(self.model.parameters())

    def make(kind="plain", rows=16, **arguments):
        model = llama()
        data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (rows, 6))] or None
        given = {"model": model}
        if kind == "model_init":
            given = {"model_init": llama}
        elif kind == "peft":
            peft = pytest.importorskip("peft")
            given["model"] = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        elif kind == "loss_func":
            given["compute_loss_func"] = lambda outputs, labels, **_: outputs.logits.square().mean()
        elif kind == "optimizers":
            optimizer = Decaying(model.parameters())
            given["optimizers"] = optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
        usual |= {"use_cpu": True, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
        args = hf.TrainingArguments(tmp_path / "out", **usual | arguments)
        return (Subclass if kind == "subclass" else hf.Trainer)(args=args, train_dataset=data, **given)

    return make


def really_train(hf, trainer, steps=3):
    class Stop(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == steps

    trainer.add_callback(Stop)
    trainer.train()
    trainer.remove_callback(Stop)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((kind, {}) for kind in ("plain", "subclass", "loss_func", "optimizers", "model_init", "peft")),
        ("plain", {"bf16": True}),
        ("plain", {"activation_checkpointing": True}),
    ],
)
def test_hf_loop_trains_as_the_trainer_does_before_and_after_training(hf, hf_trainer, kind, arguments):
    trainer = hf_trainer(kind, **arguments)
    for _ in range(1 if kind == "model_init" else 2):
        before, generators = weights(trainer.model), random_state.fingerprint(random_state.get_states())
        loop = frameworks.hf_trainer.loop_of(trainer)
        assert random_state.fingerprint(random_state.get_states()) == generators
        assert [len(step) for step in loop.batches] == [2, 2, 2]
        assert loop.settings == {"clip_norm": 1.0}
        run, losses = train(loop)
        assert weights(trainer.model).equal(before)
        assert not weights(run["model"]).equal(before)
        assert losses == pytest.approx(really_train(hf, trainer), rel=1e-3)
        assert weights(run["model"]).equal(weights(trainer.model))


def test_hf_copies_are_quiet_and_freed_and_run_copies_of_callbacks(hf, hf_trainer, tmp_path, capfd):
    class Counter(hf.TrainerCallback):
        steps = 0

        def on_step_end(self, args, state, control, **_):
            self.steps += 1
            control.should_save = control.should_evaluate = True

    trainer = hf_trainer(save_strategy="steps", save_steps=1, disable_tqdm=False)
    trainer.add_callback(counter := Counter())
    capfd.readouterr()
    holders = (trainer, trainer.args, trainer.accelerator, trainer.accelerator.gradient_state)
    before = [dict(vars(holder)) for holder in holders]
    loop = frameworks.hf_trainer.loop_of(trainer)
    run, _ = train(loop)
    assert (run["trainer"].pop_callback(Counter).steps, counter.steps) == (3, 0)
    assert [vars(holder) for holder in holders] == before
    assert capfd.readouterr() == ("", "")
    assert not list((tmp_path / "out").iterdir())
    assert_freed(loop)


def test_hf_collator_keeps_the_generator_that_it_makes_at_first_use(hf, hf_trainer):
    class Collator:
        generator = None

        def __call__(self, rows):
            self.generator = self.generator or torch.Generator().manual_seed(1)
            ids = torch.randint(16, (len(rows), 6), generator=self.generator)
            return {"input_ids": ids, "labels": ids}

    trainer = hf_trainer()
    trainer.data_collator = Collator()
    run, _ = train(frameworks.hf_trainer.loop_of(trainer))
    really_train(hf, trainer)
    assert weights(run["model"]).equal(weights(trainer.model))


def test_hf_trained_copy_runs_in_float64(hf, hf_trainer):
    trainer = hf_trainer("loss_func")
    really_train(hf, trainer, 1)
    loop = frameworks.hf_trainer.loop_of(trainer)
    run = loop.build()
    model = run["model"].double()
    expected = sum(model(batch["input_ids"]).logits.square().mean().item() for batch in loop.batches[0])
    assert train(loop, 1, run)[1] == pytest.approx([expected], rel=1e-14, abs=0)


def test_hf_steps_stay_whole_across_epochs_and_end_with_the_schedule(hf_trainer):
    loop = frameworks.hf_trainer.loop_of(hf_trainer(rows=10, learning_rate=0.0, num_train_epochs=2))
    assert [len(step) for step in loop.batches] == [2, 2]
    _, losses = train(loop, 99)
    assert len(losses) == 6
    assert (losses[4], losses[3]) == (losses[0], losses[1])


def test_hf_given_batches_and_bad_input(hf_trainer):
    loop_of, ids = frameworks.hf_trainer.loop_of, torch.arange(12).view(2, 6)
    batches = [{"input_ids": ids, "labels": ids}] * 4
    assert train(loop_of(hf_trainer(), batches))[0]["trainer"].state.max_steps == 12  # the dataset's
    trainer = hf_trainer(rows=0)
    assert train(loop_of(trainer, batches))[0]["trainer"].state.max_steps == 6
    assert len(train(loop_of(hf_trainer(rows=0, max_steps=9), iter(batches)))[1]) == 3
    for given, cause in [(None, "no train_dataset"), (iter(batches), "max_steps"), ([], "gave 0")]:
        with pytest.raises(InputError, match=cause):
            loop_of(trainer, given)
    trainer.is_deepspeed_enabled = True
    with pytest.raises(InputError, match="DeepSpeed"):
        loop_of(trainer, batches)


# Lightning


@pytest.fixture
def pl(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip(getattr(request, "param", "lightning.pytorch"))


def loader(rows=16):
    generator = torch.Generator().manual_seed(1)
    data = torch.utils.data.TensorDataset(torch.randn(rows, 4, generator=generator))
    return DataLoader(data, batch_size=2, shuffle=True, generator=generator)


def module(pl, **methods):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

        def forward(self, batch):
            self.last = self.second(self.first(batch[0].to(self.first.weight.dtype)).tanh()).square().mean()
            return self.last

        def training_step(self, batch):
            self.log("loss", loss := self(batch))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    torch.manual_seed(0)
    return type("Module", (Module,), methods)()


def pl_trainer(pl, **arguments):
    bare = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(
        **{"accelerator": "cpu", "max_epochs": 2, "enable_model_summary": False} | bare | arguments
    )


def really_fit(pl, trainer, model, data=None, batches=6):
    def stop(trainer, *arguments):
        trainer.should_stop = arguments[-1] + 1 == batches

    trainer.callbacks.append(pl.callbacks.LambdaCallback(on_train_batch_end=stop))
    trainer.fit(model, data)
    trainer.callbacks.pop()


@pytest.mark.parametrize(
    ("pl", "precision", "source"),
    [
        *(("lightning.pytorch", "32-true", source) for source in ("module", "datamodule", "loaders")),
        ("lightning.pytorch", "bf16-mixed", "loader"),
        ("pytorch_lightning", "32-true", "datamodule"),
    ],
    indirect=["pl"],
)
def test_lightning_loop_trains_as_the_trainer_does(pl, precision, source):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            self.loader = loader()

        def train_dataloader(self):
            return self.loader

        def on_after_batch_transfer(self, batch, _):
            return [2 * batch[0]]

    own = loader()
    model, data = module(pl, train_dataloader=lambda _: own), None
    if source == "loaders":
        model = module(pl, on_after_batch_transfer=lambda _, batch, __: [batch[0][0] + batch[1][0]])
        data = [loader(), loader(8)]
    elif source != "module":
        model, data = module(pl), Data() if source == "datamodule" else own
    trainer = pl_trainer(pl, precision=precision, accumulate_grad_batches=2, gradient_clip_val=0.1)
    before = weights(model)
    loop = frameworks.lightning.loop_of(trainer, model, data)
    assert [len(step) for step in loop.batches] == [2, 2, 2]
    assert loop.settings == {"clip_norm": 0.1}
    run, _ = train(loop)
    assert weights(model).equal(before)
    assert trainer.lightning_module is None
    assert not hasattr(data, "loader")
    really_fit(pl, trainer, model, data)
    assert weights(run["model"]).equal(weights(model))
    assert not weights(model).equal(before)


@pytest.mark.parametrize("kind", ["silent", "one loss", "adversarial"])
def test_lightning_manual_optimisation(pl, kind):
    def training_step(self, batch):
        self.manual_backward((loss := self(batch)) / 2)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
            if kind == "adversarial":
                self.manual_backward(-self(batch))
        return None if kind == "silent" else loss

    def configure_optimizers(self):
        return Decaying(self.first.parameters()), torch.optim.Adam(self.second.parameters())

    model = module(pl, training_step=training_step, configure_optimizers=configure_optimizers)
    model.automatic_optimization = False
    trainer, data = pl_trainer(pl), loader()
    loop = frameworks.lightning.loop_of(trainer, model, data)
    run, losses = train(loop)
    assert losses[0] == (model(loop.batches[0][0]).item() / 2 if kind == "one loss" else None)
    really_fit(pl, trainer, model, data, batches=3)
    assert weights(run["model"]).equal(weights(model))


def test_lightning_finished_trainer_goes_on_from_its_optimizer_state_in_float64(pl):
    trainer, model = pl_trainer(pl, accumulate_grad_batches=2), module(pl)
    trainer.fit(model, loader())
    loop = frameworks.lightning.loop_of(trainer)
    run = loop.build()
    assert weights(run["model"]).equal(weights(model))
    expected = sum(run["model"].double()(batch).item() for batch in loop.batches[0]) / 2
    assert train(loop, 1, run)[1] == pytest.approx([expected], rel=1e-14, abs=0)
    for each, steps in [(trainer, 8), (run["trainer"], 9)]:
        assert {state["step"].item() for state in each.optimizers[0].state.values()} == {steps}


def test_lightning_copies_are_quiet_and_freed_and_run_copies_of_callbacks(pl, tmp_path, capfd):
    class Counter(pl.Callback):
        batches = 0

        def on_train_batch_end(self, trainer, *_):
            self.batches += 1
            trainer.logger.experiment.add_scalar("batches", self.batches)

    def configure_optimizers(self):
        optimizer = Decaying(self.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val"}

    model = module(
        pl,
        configure_optimizers=configure_optimizers,
        configure_callbacks=lambda _: [pl.callbacks.EarlyStopping("val")],
        validation_step=lambda *_: pytest.fail("validated"),
        val_dataloader=lambda _: loader(),
    )
    callbacks = [counter := Counter(), pl.callbacks.LearningRateMonitor()]
    clip = {"gradient_clip_val": 2, "gradient_clip_algorithm": "value"}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, profiler="simple", **clip)
    capfd.readouterr()
    loop = frameworks.lightning.loop_of(trainer, model, list(loader(4)))
    assert loop.settings == {"clip_value": 2}
    run, _ = train(loop, 5)
    assert ([each.batches for each in run["trainer"].callbacks], counter.batches) == ([5], 0)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert_freed(loop)


def test_lightning_bad_input(pl):
    trainer, model = pl_trainer(pl), module(pl)
    for arguments, cause in [
        ((trainer,), "no model"),
        ((trainer, torch.nn.ReLU()), "not ReLU"),
        ((trainer, model), "no train_dataloader"),
        ((trainer, model, []), "gave 0"),
        ((trainer, model, 3), "iterable"),
        ((pl_trainer(pl, limit_train_batches=0), model, loader()), "nothing to train on"),
        ((pl_trainer(pl, devices=2, strategy="ddp_spawn"), model, loader()), "DDPStrategy"),
    ]:
        with pytest.raises(InputError, match=cause):
            frameworks.lightning.loop_of(*arguments)
    model.rows = (row for row in ())
    with pytest.raises(InputError, match=r"cannot be copied.*generator"):
        frameworks.lightning.loop_of(trainer, model, loader())
