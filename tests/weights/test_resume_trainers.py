"""Real trainers, with their own checkpoints, resumes and loaders."""

import copy
import functools

import pytest
from resumes import assert_names

from conformance import verify_resume
from conformance.errors import InputError
from conformance.frameworks import random_state

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

torch = pytest.importorskip("torch")
nn = torch.nn
full = functools.partial(pytest.param, marks=pytest.mark.full)
check = functools.partial(verify_resume, steps=2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 4, bias=False)
        self.last.weight = self.first.weight
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.average.lerp_(self.first.bias.detach(), 0.5)
        return {"loss": self.last(self.drop(self.first(x))).square().mean()}


def nothing(*_):
    pass


def untie(net, _):
    net.last.weight = nn.Parameter(net.first.weight.detach().clone())


def alias(net, _):
    net.average = net.first.bias.detach()


# What is done to the model and the number of steps, after the save or after the load.
FAULTS = [
    full("save", lambda net, _: net.half(), "disturbs the run: it casts float32 to float16"),
    full("save", lambda net, _: torch.rand(1), "disturbs the run: it draws from a generator"),
    (
        "save",
        lambda net, _: net.first.bias.data.copy_(net.average),
        "disturbs the run: it changes parameters",
    ),
    ("save", lambda _, steps: 1 / steps, "the save raises ZeroDivisionError: division by zero (with a check"),
    ("load", alias, "loaded state shares memory within the run"),
    ("load", untie, "tied weights come back untied"),
]
IN_MEMORY = [
    (copy.copy, copy.deepcopy, "the checkpoint shares memory with the live run"),
    (copy.deepcopy, copy.copy, "loaded state shares memory with the checkpoint"),
    (copy.deepcopy, copy.deepcopy, None),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def state_of(model):
    generators = random_state.fingerprint(random_state.get_states())
    return generators, [each.tolist() for each in model.state_dict().values()]


# Hugging Face


@pytest.fixture
def hf(monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield pytest.importorskip("transformers")
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


def hf_trainer(hf, *, save=nothing, load=nothing, model=None, rows=12, given=(), **arguments):
    class Trainer(hf.Trainer):
        def _save(self, output_dir, **_):  # safetensors refuses the tie of a plain module
            super()._save(output_dir, {name: x.clone() for name, x in self.model.state_dict().items()})

        def _save_checkpoint(self, *arguments):
            super()._save_checkpoint(*arguments)
            save(self.model, self.state.global_step)

        def _load_from_checkpoint(self, path):
            if load is not None or not path.endswith("-0"):
                super()._load_from_checkpoint(path)
            (load or nothing)(self.model, None)

    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    args = hf.TrainingArguments("out", use_cpu=True, **usual | arguments)
    if model is None:
        return Trainer(Net(), args, train_dataset=[{"x": x} for x in torch.randn(rows, 4)], **dict(given))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (rows, 6))]
    return hf.Trainer(model, args, train_dataset=data, **dict(given))


def gpt2(hf):
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, n_positions=8))


def counter(hf):
    class Counter(hf.TrainerCallback, hf.trainer_callback.ExportableState):
        def __init__(self):
            self.steps, self.paths = 0, []

        def on_step_end(self, *_, **__):
            self.steps += 1

        def on_save(self, args, *_, **__):
            self.paths.append(args.output_dir)

        def state(self):
            return {"args": {}, "attributes": {"steps": self.steps}}

    return Counter()


def test_hf_passes_and_is_left_alone(hf, tmp_path, capfd):
    given = {"callbacks": [callback := counter(hf)]}
    trainer = hf_trainer(hf, rows=99, given=given, restore_callback_states_from_checkpoint=True, save_steps=1)
    before = state_of(trainer.model), sorted(tmp_path.rglob("*"))
    capfd.readouterr()
    check(trainer).assert_ok()
    assert (state_of(trainer.model), sorted(tmp_path.rglob("*"))) == before
    assert (trainer.optimizer, callback.steps, callback.paths, *capfd.readouterr()) == (None, 0, [], "", "")


@pytest.mark.parametrize(("when", "deed", "cause"), [*FAULTS, ("load", None, "the load is skipped")])
def test_hf_faults(hf, when, deed, cause):
    assert_names(check(hf_trainer(hf, num_train_epochs=1, rows=16, **{when: deed})), cause)


@pytest.mark.parametrize(
    ("setting", "cause"), [("ignore_data_skip", "lost data position"), ("save_only_model", "lost optimizer")]
)
def test_hf_settings_that_lose_state(hf, setting, cause):
    result = check(hf_trainer(hf, **{setting: True}))
    assert_names(result, cause)
    assert_names(result, f"{setting}=True")


@pytest.mark.full
def test_hf_defaults_that_do_not_resume_exactly(hf):
    unrestored = check(hf_trainer(hf, given={"callbacks": [counter(hf)]}))
    assert_names(unrestored, "lost callbacks: callbacks.Counter.steps")
    assert_names(unrestored, "restore_callback_states_from_checkpoint=True")

    def masking(rows):
        return {"x": torch.stack([row["x"] for row in rows]) * (torch.rand(len(rows), 4) > 0.3)}

    result = check(hf_trainer(hf, given={"data_collator": masking}))
    assert_names(result, "step 3 gets other batches")
    assert "before it restores the random generators" in result.advice[0]


@pytest.mark.full
@pytest.mark.parametrize("arguments", [{}, {"bf16": True}, {"save_strategy": "epoch", "warmup_steps": 2}])
def test_hf_tied_gpt2(hf, arguments):
    verify_resume(hf_trainer(hf, model=gpt2(hf), rows=17, **arguments)).assert_ok()


@pytest.mark.full
def test_hf_lora_and_a_save_that_merges_it(hf):
    peft = pytest.importorskip("peft")

    class Merge(hf.TrainerCallback):
        def on_save(self, *_, model, **__):
            model.merge_adapter()

    trainer = hf_trainer(hf, model=peft.get_peft_model(gpt2(hf), peft.LoraConfig(r=2, lora_dropout=0.1)))
    check(trainer).assert_ok()
    trainer.add_callback(Merge)
    assert_names(check(trainer), "the save disturbs the run: it changes parameters")


@pytest.mark.full
@pytest.mark.parametrize(("on_save", "on_load", "cause"), IN_MEMORY)
def test_hf_with_the_optimizer_kept_in_memory(hf, on_save, on_load, cause):
    trainer, store = hf_trainer(hf), {}

    class InMemory(type(trainer)):
        def _save_optimizer_and_scheduler(self, path):
            store[path] = on_save([self.optimizer.state_dict(), self.lr_scheduler.state_dict()])

        def _load_optimizer_and_scheduler(self, path):
            for part, state in zip((self.optimizer, self.lr_scheduler), on_load(store[path]), strict=True):
                part.load_state_dict(state)

    result = check(InMemory(Net(), trainer.args, train_dataset=trainer.train_dataset))
    assert_names(result, cause) if cause else result.assert_ok()


@pytest.mark.full
def test_hf_does_not_load_the_weights_that_it_renames(hf):
    class Trainer(hf.Trainer):
        def _save(self, output_dir, **_):
            self.model.save_pretrained(output_dir, save_original_format=False)

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = hf.MixtralForCausalLM(hf.MixtralConfig(vocab_size=16, num_hidden_layers=1, **sizes))
    trainer = hf_trainer(hf, model=model, num_train_epochs=1, rows=16)
    assert_names(check(trainer), "lost parameters: model.model.layers.0.mlp.gate.weight")
    check(Trainer(model, trainer.args, train_dataset=trainer.train_dataset)).assert_ok()


@pytest.mark.full
def test_hf_on_other_batches(hf):
    batches = [{"x": x} for x in torch.randn(6, 2, 4)]
    check(hf_trainer(hf), batches=batches).assert_ok()
    assert_names(check(hf_trainer(hf, ignore_data_skip=True), batches=batches), "lost data position")


def test_hf_bad_input(hf):
    with pytest.raises(InputError, match="batches is a generator"):
        check(hf_trainer(hf), batches=(x for x in []))
    with pytest.raises(InputError, match="takes no step after a checkpoint"):
        check(hf_trainer(hf, max_steps=2))
    with pytest.raises(InputError, match="or a Lightning Trainer and model="):
        check(hf_trainer(hf), model=Net())


# Lightning


@pytest.fixture
def pl(request):
    return pytest.importorskip(getattr(request, "param", "lightning.pytorch"))


class Resuming:
    """A loader that shuffles by the epoch, and saves its place."""

    def __init__(self, length=6, takes_epoch=True):
        self.batches, self.epoch, self.taken = torch.randn(length, 2, 4), 0, 0
        self.sampler = self if takes_epoch else None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        order = torch.Generator().manual_seed(self.epoch if self.sampler else self.taken // len(self))
        for index in torch.randperm(len(self), generator=order)[self.taken % len(self) :]:
            self.taken += 1
            yield self.batches[index]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def module(pl, save=nothing, load=nothing, saves_generator=True):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.saves = Net(), 0

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch)["loss"])
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

        def on_save_checkpoint(self, checkpoint):
            checkpoint |= {"rng": torch.get_rng_state(), "state_dict": copy.deepcopy(self.state_dict())}
            self.saves += 1
            save(self.net, self.global_step)

        def on_load_checkpoint(self, checkpoint):
            if saves_generator:
                torch.set_rng_state(checkpoint["rng"])
            if load is None and not checkpoint["global_step"]:
                checkpoint["state_dict"] = self.state_dict()

        def load_state_dict(self, *arguments, **keywords):
            keys = super().load_state_dict(*arguments, **keywords)
            (load or nothing)(self.net, None)
            return keys

    return Module()


def pl_trainer(pl, **arguments):
    return pl.Trainer(**{"accelerator": "cpu", "max_epochs": 3, "accumulate_grad_batches": 2} | arguments)


def shuffled():
    return torch.utils.data.DataLoader(torch.randn(12, 4), batch_size=2, shuffle=True)


@pytest.mark.parametrize("pl", ["lightning.pytorch", full("pytorch_lightning")], indirect=True)
def test_lightning_passes_and_is_left_alone(pl, tmp_path, capfd):
    trainer, model, loader = pl_trainer(pl), module(pl), Resuming()
    before = state_of(model)
    capfd.readouterr()
    check(trainer, model=model, batches=loader).assert_ok()
    assert (state_of(model), model.saves, loader.taken, trainer.global_step) == (before, 0, 0, 0)
    assert (*tmp_path.iterdir(), *capfd.readouterr()) == ("", "")


@pytest.mark.parametrize(
    ("when", "deed", "cause"),
    [
        *FAULTS,
        ("load", None, "the load is skipped"),
        full("save", lambda net, _: net.eval(), "it leaves the model in eval()"),
    ],
)
def test_lightning_faults(pl, when, deed, cause):
    trainer = pl_trainer(pl, max_epochs=1)
    assert_names(check(trainer, model=module(pl, **{when: deed}), batches=Resuming(8)), cause)


@pytest.mark.parametrize("pl", ["pytorch_lightning", full("lightning.pytorch")], indirect=True)
def test_lightning_resumes_a_plain_loader_only_at_an_epochs_end(pl):
    given = {"model": module(pl), "batches": shuffled()}
    result = check(pl_trainer(pl), **given)
    assert_names(result, "lost data position: step 3 gets other batches")
    assert 'skip=["mid-epoch"]' in result.advice[0]
    check(pl_trainer(pl), **given, skip=["mid-epoch"]).assert_ok()


@pytest.mark.full
@pytest.mark.parametrize(("on_save", "on_load", "cause"), IN_MEMORY)
def test_lightning_with_checkpoints_in_memory(pl, on_save, on_load, cause):
    store = {}

    class InMemory(pl.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, **_):
            store[str(path)] = on_save(checkpoint)

        def load_checkpoint(self, path, **_):
            return on_load(store[str(path)])

    result = check(pl_trainer(pl, plugins=[InMemory()]), model=module(pl), batches=Resuming())
    assert_names(result, cause) if cause else result.assert_ok()


def test_lightning_settings_that_lose_state(pl):
    trainer = pl_trainer(pl, callbacks=[pl.callbacks.ModelCheckpoint(save_weights_only=True)])
    assert_names(check(trainer, model=module(pl), batches=Resuming()), "save_weights_only=True")
    result = check(pl_trainer(pl), model=module(pl, saves_generator=False), batches=Resuming())
    assert_names(result, "lost random state: global torch")
    assert "Lightning saves no random generator" in result.advice[0]


@pytest.mark.full
@pytest.mark.parametrize(("max_steps", "why"), [(-1, "does not load a loader's state"), (50, "adds a batch")])
def test_lightning_defaults_that_do_not_resume_at_an_epochs_end(pl, max_steps, why):
    given = {"model": module(pl), "batches": Resuming(takes_epoch=False)}
    result = check(pl_trainer(pl, max_steps=max_steps), **given)
    assert_names(result, "other batches than if the run had gone on (with a checkpoint at step 3, epoch end)")
    assert why in result.advice[0]
    by_steps = [pl.callbacks.ModelCheckpoint(every_n_train_steps=100)]
    check(pl_trainer(pl, max_steps=max_steps, callbacks=by_steps), **given).assert_ok()


@pytest.mark.full
@pytest.mark.parametrize("steps_it", [True, False])
def test_lightning_steps_a_plateau_scheduler_after_the_save(pl, steps_it):
    class Module(type(module(pl))):
        def val_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(9, 4), batch_size=2)

        def validation_step(self, batch):
            self.log("val", self.net(batch)["loss"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.01)
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            given = {"scheduler": self.plateau, "monitor": "val", "frequency": 10**9 if steps_it else 1}
            return {"optimizer": optimizer, "lr_scheduler": given}

        def on_validation_epoch_end(self):
            if steps_it:
                self.plateau.step(self.trainer.callback_metrics["val"])

    result = check(pl_trainer(pl), model=Module(), batches=shuffled(), skip=["mid-epoch"])
    assert (result.ok, "steps ReduceLROnPlateau after" in str(result)) == (steps_it, not steps_it), result


@pytest.mark.full
@pytest.mark.parametrize("length", [6, 99])
def test_lightning_with_a_data_module_that_draws_its_data(pl, length):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            self.loader = Resuming(length)

        def train_dataloader(self):
            return self.loader

    result = check(pl_trainer(pl, precision="bf16-mixed"), model=module(pl), batches=Data())
    result.assert_ok()
    assert any("a checkpoint at an epoch's end" in line for line in result.untested) == (length == 99)
