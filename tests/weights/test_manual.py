"""The examples on the pages about the weight checks, as they stand there."""

import copy

import numpy as np
import pytest
from manual import blocks

import conformance


@pytest.fixture
def names(torch, tmp_path, monkeypatch):
    """What the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def train_step():
        model(torch.randn(8, 3)).square().mean().backward()
        optimizer.step()

    return {
        "conformance": conformance,
        "torch": torch,
        "model": model,
        "optimizer": optimizer,
        "train_step": train_step,
        "trainer": model,
        "generator": copy.deepcopy(model).bfloat16(),
        "sync": lambda source, target: target.load_state_dict(source.state_dict()),
    }


def test_changed_and_synced(names):
    (example,) = blocks("docs/weights.md", "python")
    exec(example, names)
    with pytest.raises(AssertionError, match="no sync"):
        exec(example, names | {"sync": lambda *_: None})


def test_a_history(names):
    (example,) = blocks("docs/syncs.md", "python")
    exec(example, names)
    with pytest.raises(AssertionError, match="one version behind"):
        exec(example, names | {"sync": lambda *_: None})


@pytest.mark.usefixtures("torch")
def test_resume(capsys):
    (example,) = blocks("docs/resume.md", "python")
    exec(example, {})
    assert f"# {capsys.readouterr().out}" == example.splitlines(keepends=True)[-1]


def test_a_checkpoint_and_snapshots(names):
    checkpoint, snapshots = blocks("docs/weight-sources.md", "python")
    exec(snapshots, names)
    names["train_step"]()
    exec(checkpoint, names)
    for before in (names["before"], "before.safetensors"):
        conformance.verify_changed(before, "checkpoint.pt").assert_ok()


def test_reading_a_result(names):
    (example,) = blocks("docs/check-results.md", "python")
    names["before"] = conformance.snapshot(names["model"])
    exec(example, names)
    assert names["wrong"] == ["weight", "bias"]


def test_the_map(map_file, normal):
    (text,) = blocks("docs/name-maps.md", "toml")
    parts = {f"h.0.{name}.weight": normal(2, 3) for name in "qkv"}
    source = parts | {"transformer.wte": normal(4), "h.0.attn.bias": normal(1)}
    target = {"h.0.qkv.weight": np.concatenate(list(parts.values())).T, "wte": source["transformer.wte"]}
    conformance.verify_synced(source, target, map=map_file(text)).assert_ok()
