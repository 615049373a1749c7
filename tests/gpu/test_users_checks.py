"""The checks of a user's own PyTorch code, on an NVIDIA GPU. Without one they are skipped."""

import copy
from contextlib import contextmanager

import pytest
from own_steps import CLASSES, Applying, F, adamw, classified, examples, mlp, nn, torch, training
from verdicts import assert_right, assert_wrong, each_of

from conformance import compare, record, verify_changed, verify_resume, verify_synced

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on(device, *actions, model=mlp, batch=examples, **arguments):
    return training(
        *actions,
        model=lambda: model().to(device),
        batch=lambda: [x.to(device) for x in batch()],
        **arguments,
    )


def under(dtype):
    def loss(run, batch):
        with torch.autocast(DEVICE, dtype):
            return classified(run, batch)

    return loss


def labelled(make):
    return lambda: (make(), torch.randint(CLASSES, (8,)))


def convnet(eps=1e-5):
    blocks = [nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32, eps), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*blocks, nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(32 * 36, CLASSES))


def recurrent(kind):
    layers = kind(6, 16, 2, batch_first=True), Applying(lambda x: x[0][:, -1])
    return nn.Sequential(*layers, nn.Linear(16, CLASSES))


def encoder():
    layer = nn.TransformerEncoderLayer(128, 2, 64, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 128), layer, Applying(lambda x: x.mean(1)), nn.Linear(128, CLASSES))


def attention():
    def causal(x):
        heads = x.unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True).mean(2).flatten(1)

    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 384), Applying(causal), nn.Linear(128, CLASSES))


IMAGES = labelled(lambda: torch.randn(8, 16, 16, 16))
SEQUENCES = labelled(lambda: torch.randn(8, 5, 6))
TEXT = labelled(lambda: torch.randint(50, (8, 136)))
MODELS = {
    "dropout": {"model": lambda: mlp(nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.3))},
    "convnet": {"model": convnet, "batch": IMAGES},
    "lstm": {"model": lambda: recurrent(nn.LSTM), "batch": SEQUENCES},
    "gru": {"model": lambda: recurrent(nn.GRU), "batch": SEQUENCES},
    "encoder": {"model": encoder, "batch": TEXT},
    "attention": {"model": attention, "batch": TEXT},
}
SCALED = {"parts": {"scaler": lambda run: torch.amp.GradScaler(DEVICE, 256.0)}, "loss": under(torch.float16)}
PRECISIONS = {
    "float32": ("zero backward step", {}),
    "bf16": ("zero backward step", {"loss": under(torch.bfloat16)}),
    "fp16": ("zero backward scaled_step update", SCALED),
}


@each_of(MODELS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_right_step_passes(row, precision):
    actions, arguments = PRECISIONS[precision]
    assert_right(on(DEVICE, actions, **row, **arguments))


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": False}, {"capturable": True}], ids=str)
def test_each_implementation_of_an_optimizer_passes(options):
    assert_right(on(DEVICE, optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01, **options)))


@contextmanager
def products_in(precision, library):
    before, library.fp32_precision = library.fp32_precision, precision
    try:
        yield
    finally:
        library.fp32_precision = before


def test_a_step_with_tf32_passes():
    with products_in("tf32", torch.backends.cuda.matmul):
        assert_right(on(DEVICE, **MODELS["encoder"]))


@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "vit", "mixtral", "resnet", "convnext"])
def test_a_librarys_model_passes(name, precision):
    pytest.importorskip("transformers")
    from architectures import arguments

    assert_right(arguments(name, precision, device=DEVICE))


def test_a_wrong_gradient_fails():
    assert_wrong(on(DEVICE, model=lambda: mlp(Applying(lambda x: x * x.detach()))), "detach")


def test_gradients_that_are_never_cleared_fail():
    assert_wrong(on(DEVICE, "backward step", **MODELS["convnet"]), "zero_grad")


def test_a_clip_of_scaled_gradients_fails():
    arguments = on(DEVICE, "zero backward clip scaled_step update", **SCALED, settings={"clip_norm": 0.05})
    assert_wrong(arguments, "scale")


def recorded(folder, device, **model):
    arguments = on(device, **model)
    run, step, batches = arguments["build"](), arguments["step"], arguments["batches"]
    with record(folder, run["model"], run["optimizer"]) as recording:
        recording.float64(step, run, batches[0])
        for batch in batches:
            recording.step(loss=step(run, batch))
    return folder


@pytest.mark.parametrize("name", ["convnet", "lstm", "attention"])
def test_the_cpu_agrees_with_a_recording_on_the_gpu(name, tmp_path):
    reference = recorded(tmp_path / "gpu", DEVICE, **MODELS[name])
    compare(reference, recorded(tmp_path / "cpu", "cpu", **MODELS[name])).assert_ok()


@pytest.mark.parametrize(("eps", "status"), [(1e-5, "pass"), (1e-3, "fail")])
def test_the_gpu_without_tf32_against_a_recording_on_the_cpu(eps, status, tmp_path):
    reference = recorded(tmp_path / "cpu", "cpu", **MODELS["convnet"])
    with products_in("ieee", torch.backends.cudnn.conv):
        candidate = recorded(tmp_path / "gpu", DEVICE, model=lambda: convnet(eps), batch=IMAGES)
    result = compare(reference, candidate)
    assert result.status == status, result.summary()


@pytest.mark.parametrize("keeps", [True, False])
def test_a_resume_has_to_keep_the_gpus_generator(keeps):
    arguments = on(DEVICE, **MODELS["dropout"], optimizer=adamw)

    def save(run, path):
        torch.save(
            ({name: part.state_dict() for name, part in run.items()}, torch.cuda.get_rng_state()), path
        )

    def load(run, path):
        states, generator = torch.load(path)
        for name, state in states.items():
            run[name].load_state_dict(state)
        if keeps:
            torch.cuda.set_rng_state(generator)

    def step(run, index):
        return arguments["step"](run, arguments["batches"][index % 3])

    result = verify_resume(build=arguments["build"], step=step, save=save, load=load)
    assert result.status == ("pass" if keeps else "fail"), result.summary()
    assert result.diagnosis == (() if keeps else ("lost random state: global torch.cuda",))


def test_weights_on_the_gpu_against_a_checkpoint(tmp_path):
    arguments = on(DEVICE)
    run = arguments["build"]()
    torch.save(run["model"].state_dict(), old := tmp_path / "old.pt")
    assert verify_synced(run["model"], old).status == "pass"
    arguments["step"](run, arguments["batches"][0])
    assert verify_changed(old, run["model"]).status == "pass"
    assert verify_synced(run["model"], old).status == "fail"


@pytest.mark.parametrize("products", ["ieee", "tf32"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("widens", [True, False])
def test_adapters_that_the_gpu_merged(widens, dtype, products):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=64, lora_alpha=48, target_modules=["0"], init_lora_weights=False)
    base = nn.Sequential(nn.Linear(1024, 512)).to(DEVICE, dtype)
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=widens)
    with products_in(products, torch.backends.cuda.matmul):
        target = copy.deepcopy(model).merge_and_unload()
        verify_synced(model, target).assert_ok()
        base[0].lora_B["default"].weight.data *= 1.02
        assert verify_synced(model, target).status == "fail"
