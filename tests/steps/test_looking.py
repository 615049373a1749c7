"""Looking changes nothing: training with every check in it gives the same bits as training without."""

import copy
import functools
import pickle
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import conformance
from conformance.errors import InputError
from conformance.steps.recording.stored import open_recording

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
from torch.utils.checkpoint import checkpoint  # noqa: E402

TINY = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
RUNS = {}


def listed(build):
    RUNS[build.__name__] = build
    return build


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 16), *middle, nn.Tanh(), nn.Linear(16, 4))


def loop(model, forward=None, optimizer=None, *, after=lambda: None, **extras):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)

    def step(x):
        optimizer.zero_grad()
        (loss := (forward or model)(x).float().square().mean()).backward()
        optimizer.step()
        after()
        return loss.detach()

    return SimpleNamespace(model=model, optimizer=optimizer, step=step, **extras)


def tokens(x):
    return (x.abs() > torch.tensor([0.2, 0.5, 1.0]).reshape(3, 1, 1)).sum(0) * 7


def language_model(kind, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **TINY, bos_token_id=0, eos_token_id=0, **options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def language_loop(model):
    return loop(model, lambda x: model(tokens(x), labels=tokens(x)).loss)


@listed
def convolutions_with_dropout():
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.3), nn.Flatten()
    return loop(nn.Sequential(nn.Unflatten(1, (2, 2, 2)), *layers).to(memory_format=torch.channels_last))


@listed
def lstm():
    model = nn.LSTM(8, 5)
    return loop(model, lambda x: model(x)[0])


@listed
def spectral_norm():
    return loop(mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))))


@listed
def encoder_with_its_fast_path_between_steps():
    model, outputs = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), []

    def evaluate():
        with torch.no_grad():
            outputs.append(model.eval()(torch.arange(24.0).sin().reshape(1, 3, 8)))
        model.train()

    return loop(model, after=evaluate, also=outputs)


@listed
def quantisation_aware():
    from torch.ao import quantization

    model = mlp()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return loop(quantization.prepare_qat(model), widens=False)


@listed
def lazy_tables_counters_and_generators():
    table = functools.cache(lambda dtype=None: torch.cos(torch.arange(16) * 10.1))

    class Positions(nn.Module):
        own, shared, calls = None, {}, 0

        def forward(self, x):
            if self.own is None:
                self.own = torch.sin(torch.arange(16) * 10.1).to(x.dtype)
            if not hasattr(Positions, "late"):
                Positions.late = torch.arange(16).sqrt()
            self.calls, x = self.calls + 1, x + self.late / 16
            return x * self.own + table() * self.calls + self.shared.setdefault(0, torch.arange(16).tan())

    model, teacher = mlp(Positions()), nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4, momentum=None))
    own, numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)
    done, centre = torch.tensor(0), torch.zeros(4)

    def forward(x):
        done.add_(1)
        centre.lerp_(teacher(x).detach()[0], 0.5)
        return model(x + torch.rand(8, generator=own) * numpy.random()) * done - centre

    return loop(model, forward, also=teacher.state_dict())


@listed
def loss_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach() * scaler.get_scale()

    settings = {"loss_scale": lambda _: scaler.get_scale(), "clip_norm": 0.1}
    return SimpleNamespace(model=model, optimizer=optimizer, step=step, settings=settings)


def checkpointed(reentrant):
    model = mlp()

    def segment(h):
        return model[1:](h.float() * torch.ones(16, dtype=torch.float32))

    return loop(model, lambda x: checkpoint(segment, model[0](x), use_reentrant=reentrant))


RUNS |= {"checkpointing": lambda: checkpointed(False), "reentrant_checkpointing": lambda: checkpointed(True)}


@listed
def copies_and_pickles():
    model, kept = mlp(), []

    def keep():
        averaged = torch.optim.swa_utils.AveragedModel(model)
        averaged.update_parameters(model)
        pickled = pickle.dumps(copy.deepcopy(model))
        assert b"conformance" not in pickled + pickle.dumps(model)
        kept.append(averaged(torch.ones(8)).detach())

    return loop(model, after=keep, also=kept)


@listed
def compiled_in_place():
    class Own(nn.Sequential):  # PyTorch compiles none of its own containers in place
        def forward(self, x):
            return super().forward(x)

    (model := Own(mlp())).compile(backend="aot_eager", fullgraph=True)
    return loop(model)


@listed
def compiled_wrapper():
    return loop(torch.compile(mlp(), backend="eager", fullgraph=True))


@listed
def compiled_step():
    run = loop(mlp())
    run.step = torch.compile(run.step, backend="eager")
    return run


@listed
def closure_with_a_prior_and_quasi_random_noise():
    model, sobol = mlp(), torch.quasirandom.SobolEngine(8, scramble=True)
    prior = torch.distributions.Categorical(probs=torch.tensor([0.1, 0.2, 0.3, 0.4]))  # caches its logits
    optimizer, losses = torch.optim.AdamW(model.parameters()), []

    def closure(x):
        optimizer.zero_grad()
        losses.append((model(x + sobol.draw(1)).softmax(-1) * prior.logits).sum())
        losses[-1].backward()
        return losses[-1].detach()

    return SimpleNamespace(
        model=model, optimizer=optimizer, step=lambda x: optimizer.step(lambda: closure(x))
    )


@listed
def vmap_and_a_schedule_that_moves_first():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    def forward(x):
        schedule.step()
        return torch.vmap(lambda row: model(row * torch.ones(8).float()))(x)

    return loop(model, forward, optimizer)


@listed
def iterator_inside_the_step():
    model, scales = mlp(), (1 + index for index in range(9))
    return loop(model, lambda x: model(x) * next(scales), widens=False)


@listed
def optimizer_subclass():
    class Clipping(torch.optim.AdamW):
        def step(self, closure=None):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            return super().step(closure)

    torch.optim.AdamW(mlp().parameters())  # PyTorch wraps a class's step when it is first made
    return loop(model := mlp(), None, Clipping(model.parameters()), settings={"clip_norm": 0.1})


@listed
def accelerate_in_bf16():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # it is one for the process
    accelerator, model = accelerate.Accelerator(cpu=True, mixed_precision="bf16"), mlp()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    return loop(model, None, optimizer, format="bfloat16")


@listed
def gpt2_with_dropout():
    return language_loop(language_model("gpt2"))


@listed
def llama_with_lora_and_checkpointing():
    peft, model = pytest.importorskip("peft"), language_model("llama", intermediate_size=16)
    model.gradient_checkpointing_enable()
    return language_loop(peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)))


@listed
def mixtral_with_grouped_mm():
    model = language_model("mixtral", intermediate_size=16, num_key_value_heads=1, num_local_experts=4)
    model.set_experts_implementation("grouped_mm")
    return language_loop(model)


@listed
def ddp():
    return loop(nn.parallel.DistributedDataParallel(mlp()), widens=False)


@listed
def fsdp2_in_bf16():
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
    model, policy = mlp(), fsdp.MixedPrecisionPolicy(torch.bfloat16)
    for module in (model[0], model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy)
    return loop(model, widens=False, format="bfloat16")


@pytest.fixture
def process_group(request, monkeypatch):
    if request.node.callspec.id not in ("ddp", "fsdp2_in_bf16"):
        yield
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    yield
    torch.distributed.destroy_process_group()


def bits(run, losses):
    values = [*losses, *run.model.state_dict().values(), torch.rand(1)]
    also = getattr(run, "also", [])
    values += also.values() if isinstance(also, dict) else also
    return [(x.dtype, (x.full_tensor() if hasattr(x, "full_tensor") else x).tolist()) for x in values]


def train(build, folder=None):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    run, losses = build(), []
    batches = torch.randn(3, 6, 8).unbind()
    with ExitStack() as stack:
        if folder:
            settings = getattr(run, "settings", None)
            recording = conformance.record(
                folder, run.model, run.optimizer, settings=settings, activations=True
            )
            recording = stack.enter_context(recording)
            widens = getattr(run, "widens", True)
            with nullcontext() if widens else pytest.raises(InputError):
                recording.float64(run.step, batches[0])
        for batch in batches:
            before = folder and conformance.snapshot(run.model)
            losses.append(run.step(batch))
            if folder:
                recording.step(loss=losses[-1], batch=batch)
                conformance.verify_changed(before, run.model)
                conformance.verify_synced(run.model, conformance.snapshot(run.model, digest=True))
    losses.append(run.step(batches[0]))
    return run, bits(run, losses)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(quantiz|quant_min|reduce_range|lr_scheduler.step)")
@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("build", RUNS.values(), ids=RUNS)
def test_training_is_the_same_with_checks_in_it(build, ref, port):
    run, watched = train(build, ref)
    assert watched == train(build)[1]
    assert not nn.modules.module._global_forward_hooks | nn.modules.module._global_forward_pre_hooks

    train(build, port)
    conformance.compare(ref, port).assert_ok()
    found = open_recording(ref)
    assert found.coarsest_format == getattr(run, "format", "float16" if build is loss_scaler else "float32")
    if found.twin and not found.steps[0].notes.dropout:  # it is the same step
        for name, gradient in found.steps[0].under("grad").items():
            wide = found.twin.steps[0].under("grad")[name].load()
            limit = 1e-4 if found.coarsest_format == "float32" else 0.1
            assert np.linalg.norm(gradient.load() - wide) <= limit * np.linalg.norm(wide) + 1e-7


def test_a_step_that_fails_in_float64_leaves_nothing_behind(ref):
    def build():
        model, seen = mlp(), []

        def forward(x):
            seen.append(model(x).detach())
            if seen[-1].dtype == torch.float64:
                raise InputError("not this one")
            return model(x)

        return loop(model, forward, also=seen, widens=False)

    assert train(build, ref)[1] == train(build)[1]


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="needs grouped_mm")
@pytest.mark.parametrize(
    ("a", "b"), [((16, 8), (2, 8, 4)), ((2, 4, 8), (8, 16)), ((4, 16), (16, 8)), ((2, 4, 8), (2, 8, 4))]
)
def test_grouped_mm_in_float64_is_pytorchs(a, b):
    from conformance.frameworks.torch.float64 import grouped_mm

    a, b = torch.randn(a), torch.randn(b)
    offs = None if a.ndim == b.ndim == 3 else torch.tensor([4, 16], dtype=torch.int32)
    torch.testing.assert_close(
        grouped_mm(a.double(), b.double(), offs).float(), F.grouped_mm(a, b, offs=offs)
    )


def test_what_cannot_be_recorded_says_so(ref, monkeypatch):
    with pytest.raises(InputError, match="lazy module"), conformance.record(ref, nn.LazyLinear(3)):
        pass
    monkeypatch.setattr(torch, "__version__", "2.3.1+cpu")
    with pytest.raises(InputError, match=r"needs PyTorch 2\.4 or newer, and this is 2\.3\.1"):
        conformance.record(ref, mlp()).__enter__()
