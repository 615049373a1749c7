"""Trainers and their libraries, each with a step that is right and one that is not."""

import copy

import pytest
from own_steps import F, examples, mlp, nn, torch
from verdicts import assert_right, assert_wrong

import conformance

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_accelerator(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, attention_dropout=0.1, **sizes)
    )


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", **options)
    )


def sentences(count=12):
    torch.manual_seed(1)
    masks = (torch.arange(12) < torch.randint(4, 13, (count, 1))).long()
    rows = zip(torch.randint(1, 32, masks.shape) * masks, masks, strict=True)
    return [{"input_ids": x, "attention_mask": y, "labels": x.masked_fill(y == 0, -100)} for x, y in rows]


@pytest.fixture
def trainer_of(tmp_path):
    def make(model, kind=transformers.Trainer, **options):
        usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / "out", **usual | options)
        return kind(model, arguments, train_dataset=sentences())

    return make


def assert_passes(trainer, checks=(), **arguments):
    result = conformance.verify_step(trainer, **arguments)
    assert result.ok, result.summary()
    assert {"derivative", "precision", "update", *checks} <= {row.group for row in result.rows}, (
        result.summary()
    )


def assert_fails(trainer, cause, **arguments):
    result = conformance.verify_step(trainer, **arguments)
    assert result.status == "fail", result.summary()
    assert cause in result.diagnosis[0], result.summary()


def test_trainer(trainer_of, tmp_path):
    trainer = trainer_of(llama(), warmup_steps=2, weight_decay=0.1, save_steps=1)
    before = copy.deepcopy(trainer.model.state_dict())
    assert_passes(trainer, ["clip", "schedule", "split", "rows", "causal", "padding"])
    assert conformance.verify_synced(before, trainer.model).ok
    assert trainer.optimizer is None
    assert not list(tmp_path.glob("out/*"))


def test_trainer_with_lora_checkpointing_and_bf16(trainer_of):
    assert_passes(trainer_of(with_lora(llama()), gradient_checkpointing=True, bf16=True), ["checkpointing"])


def test_trainer_with_dora_and_a_collator_that_holds_the_model(trainer_of):
    trainer = trainer_of(with_lora(llama(), use_dora=True))
    trainer.data_collator = transformers.DefaultDataCollator()
    trainer.data_collator.model = trainer.model  # as DataCollatorForSeq2Seq does
    before = copy.deepcopy(trainer.model.state_dict())
    assert_passes(trainer)
    assert all(
        x.dtype == before[name].dtype and x.equal(before[name])
        for name, x in trainer.model.state_dict().items()
    )


def test_trainer_whose_own_loss_ignores_the_count_of_labels(trainer_of):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss / 2

    assert_fails(trainer_of(llama(), Own), "mean of means")


def test_trainer_whose_own_loss_is_not_divided_for_accumulation(trainer_of):
    """The model takes the count of labels, so the Trainer leaves the division to it."""

    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    assert_fails(trainer_of(llama(), Own), "counts in full")


def test_lora_that_was_added_after_the_optimizer_was_made():
    def build(is_late):
        model = llama()
        early = torch.optim.AdamW(model.parameters())
        model = with_lora(model)
        return model, early if is_late else torch.optim.AdamW(model.parameters())

    def step(run, batch):
        (loss := run[0](**batch).loss).backward()
        run[1].step()
        run[0].zero_grad()
        return loss

    arguments = {"step": step, "batches": torch.utils.data.DataLoader(sentences(), 4)}
    assert_right(arguments | {"build": lambda: build(False)})
    assert_wrong(arguments | {"build": lambda: build(True)}, "no optimizer holds .*lora_A")


def accelerated(precision="no", clips_each=False):
    def build():
        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
        )
        optimizer = torch.optim.AdamW((model := mlp()).parameters())
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        return accelerator, *accelerator.prepare(model, optimizer, scheduler)

    def step(run, batch):
        accelerator, model, optimizer, scheduler = run
        total = 0.0
        for inputs, labels in batch:
            with accelerator.accumulate(model):
                loss = F.cross_entropy(model(inputs), labels)
                accelerator.backward(loss)
                if clips_each or accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total += loss.item() / len(batch)
        return total

    batches = [[examples(), examples()] for _ in range(3)]
    return {"build": build, "step": step, "batches": batches, "settings": {"clip_norm": 0.1}}


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(precision):
    assert {"clip", "update", "schedule"} <= {row.group for row in assert_right(accelerated(precision)).rows}


def test_accelerate_that_clips_each_micro_batch():
    assert_wrong(accelerated(clips_each=True), "between the backward passes")


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning")


@pytest.fixture
def classifier(lightning):
    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = mlp(nn.Dropout(0.1), nn.GELU())

        def training_step(self, batch, _):
            self.log("loss", loss := F.cross_entropy(self.body(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}
            ]

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*examples(48)), 8)

    return Classifier


@pytest.fixture
def fitter(lightning, tmp_path):
    return lambda **options: lightning.Trainer(
        default_root_dir=tmp_path, accelerator="cpu", max_epochs=2, **options
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_lightning(fitter, classifier, precision):
    trainer = fitter(precision=precision, gradient_clip_val=0.1, accumulate_grad_batches=2)
    assert_passes(trainer, ["clip", "schedule", "rows"], model=classifier())


def test_lightning_with_a_head_outside_the_optimizer(fitter, classifier):
    class Forgetful(classifier):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.body[0].parameters())

    assert_fails(fitter(), "no optimizer holds body.3.weight", model=Forgetful())


def test_lightning_with_a_scheduler_that_is_also_stepped_by_hand(fitter, classifier):
    class Hasty(classifier):
        def on_train_batch_end(self, *_):
            self.lr_schedulers().step()

    assert_fails(fitter(), "too fast", model=Hasty())


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_lightning_with_layers_that_are_made_late(fitter, classifier, hook):
    def make(self, stage=None):
        if len(self.body) == 4:
            self.body.append(nn.Linear(4, 4))

    assert_passes(fitter(), model=type("Late", (classifier,), {hook: make})())
