"""A folder is read as its library would load it, and the weights beside the model count."""

import json

import numpy as np
import pytest

from conformance import snapshot, verify_changed, verify_synced
from conformance.errors import InputError
from conformance.tensors.formats.safetensors_file import write_arrays

INDEX = "model.safetensors.index.json"


def weights(value):
    return {"fc.weight": np.full((2, 2), value, np.float32)}


@pytest.fixture
def folder(tmp_path):
    """Numbers stand for weights, and a string for an index of that one shard."""

    def write(files):
        root = tmp_path / str(len(list(tmp_path.iterdir())))
        for name, content in files.items():
            (path := root / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                content = json.dumps({"weight_map": {"fc.weight": content}}).encode()
            if isinstance(content, bytes):
                path.write_bytes(content)
            else:  # the first bytes of a file say what it is, so .bin can be written without PyTorch
                write_arrays(path, content if isinstance(content, dict) else weights(content), {})
        return root

    return write


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": 1, INDEX: "model-1-of-1.safetensors", "model-1-of-1.safetensors": 2},
        {"model.safetensors": 1, INDEX: "model-1-of-1.safetensors"},
        {"model.safetensors": 1, "model-1-of-1.safetensors": 2},
        {"model.safetensors": 1, "pytorch_model.bin": 2},
        {"pytorch_model.bin": 1, "model.fp16.safetensors": 2},
        {
            "model.safetensors": 1,
            "model.safetensors.index.fp16.json": "model.fp16-1-of-1.safetensors",
            "model.fp16-1-of-1.safetensors": 2,
        },
        {INDEX: "model-1-of-1.safetensors", "model-1-of-1.safetensors": 1, "model-1-of-2.safetensors": 2},
        {
            "diffusion_pytorch_model.safetensors.index.json": "a.safetensors",
            "a.safetensors": 1,
            "diffusion_pytorch_model.safetensors": 2,
        },
        {
            "config.json": b'{"transformers_weights": "a.safetensors"}',
            "a.safetensors": 1,
            "model.safetensors": 2,
        },
        {
            "model.safetensors": 1,
            "checkpoint-5/model.safetensors": 2,
            "checkpoint-5/trainer_state.json": b"{}",
        },
        {"model.fp16.safetensors": 1, "tf_model.h5": b"?"},
        {"model.safetensors": 1, "model.safetensors.bak": 2},
        {"model.safetensors": 1, "head.pt.gz": b"?"},
        {"model.safetensors": 1, ".ema/model.pt": 2},
    ],
)
def test_the_copy_that_the_library_loads_is_read_and_the_others_are_named(files, folder):
    path = folder(files)
    result = verify_synced(folder({"model.safetensors": 1}), path)
    assert result.ok
    assert "not read: " in result.notes[0]
    assert verify_synced(weights(2), path).status == "fail"


def test_variants_alone_need_a_choice(folder):
    with pytest.raises(InputError, match="name the one to read"):
        snapshot(folder({"model.fp16.safetensors": 1, "model.bf16.safetensors": 2}))


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("value_head.bin", "value_head"),
        ("head.pth.tar", "head"),
        ("head.model", "head.model"),
        ("model_1.safetensors", "model_1"),
        ("2_Dense/model.safetensors", "2_Dense"),
        ("heads/reward/weights.pt", "heads.reward"),
    ],
)
def test_weights_beside_the_model_count(file, key, folder):
    source = folder({"model.safetensors": 1, file: 2})
    assert verify_synced(source, folder({"model.safetensors": 1, file: 2})).ok
    assert verify_synced(source, weights(1) | {key: weights(2)}).ok
    for result, state in [
        (verify_synced(source, folder({"model.safetensors": 1, file: 3})), "wrong"),
        (verify_synced(source, folder({"model.safetensors": 1})), "missing"),
        (verify_changed(folder({"model.safetensors": 3, file: 2}), source), "unchanged"),
    ]:
        assert {row.tensor: row.state for row in result.rows if not row.ok} == {f"{key}.fc.weight": state}
    assert verify_synced(weights(1), source).notes[0].endswith(f"has nothing of it: {key}")
    assert verify_synced(weights(2), source, select=key).ok


def test_a_file_beside_the_model_may_hold_the_models_own_names(folder):
    head = {"v_head.weight": np.ones(2)}
    path = folder({"model.safetensors": 1, "value_head.bin": head})
    assert verify_synced(weights(1) | head, path).ok
    assert verify_synced(weights(1) | {"v_head.weight": np.zeros(2)}, path).status == "fail"


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".pth.tar"])
def test_several_models_and_no_main_one(suffix, folder):
    old, new = (folder({f"actor{suffix}": x, f"critic{suffix}": 5}) for x in (1, 2))
    assert verify_changed(old, new).diagnosis == ("did not train: critic.fc.weight",)
    assert verify_changed(old, new, select="actor").ok
    assert verify_synced(weights(2), new, select="actor").ok
    assert verify_synced({"actor": weights(2), "critic": weights(5)}, new).ok
    with pytest.raises(InputError, match="choose one with select"):
        verify_synced(weights(2), new)
    with pytest.raises(InputError, match="lacks the selected key"):
        verify_changed(old, folder({f"actor{suffix}": 2}), select="critic")
    with pytest.raises(InputError, match="the file is empty"):
        verify_changed(folder({f"actor{suffix}".removesuffix(".tar"): b"", f"critic{suffix}": 5}), weights(2))


def test_a_pipeline_of_subfolders(folder):
    def pipeline(unet):
        files = {"unet/diffusion_pytorch_model.safetensors": unet, "text_encoder/model.safetensors": 5}
        return folder(files | {"model_index.json": b"{}", "scheduler/scheduler_config.json": b"{}"})

    assert verify_synced({"unet": weights(1), "text_encoder": weights(5)}, pipeline(1)).ok
    assert verify_changed(pipeline(1), pipeline(2), frozen="text_encoder.*").ok
    result = verify_synced(pipeline(2), pipeline(1), previous=pipeline(1))
    assert result.diagnosis == ("no sync: the target is as it was",)


def test_statistics_beside_the_model_need_not_move(folder):
    extras = {"stats.safetensors": {"obs.mean": np.ones(3)}, "val.safetensors": {"iou": np.full(2, np.nan)}}
    old, new = (folder({"model.safetensors": x} | extras) for x in (1, 2))
    assert verify_changed(old, new).ok


def test_a_damaged_file_beside_the_model_is_not_passed_over(folder):
    source, target = (folder({"model.safetensors": 1, "head.safetensors": b"cut short"}) for _ in range(2))
    with pytest.raises(InputError, match=r"head\.safetensors: not a safetensors file"):
        verify_synced(source, target)
    assert verify_synced(weights(1), target).notes[0].endswith("could not be read: head")


def test_accelerates_save_state(torch, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    models = [torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    accelerator.prepare(*models, *optimizers, torch.optim.lr_scheduler.StepLR(optimizers[0], 3))
    accelerator.save_state(tmp_path / "0")
    for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True), 1):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        accelerator.save_state(tmp_path / str(index))
    assert verify_changed(tmp_path / "0", tmp_path / "1").diagnosis == (
        "did not train: model_1.bias, model_1.weight",
    )
    verify_changed(tmp_path / "0", tmp_path / "2").assert_ok()
    verify_synced(models[0], tmp_path / "2").assert_ok()
    verify_synced(models[1], tmp_path / "2", select="model_1").assert_ok()
    verify_synced({"model": models[0], "model_1": models[1]}, tmp_path / "2").assert_ok()
