"""A float32 trainer and a bf16 generator with fused q, k, v in four shards, one step at rate 1e-6 apart."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from conformance import verify_synced

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
hub = pytest.importorskip("huggingface_hub")

EXAMPLE = Path(__file__).parents[2] / "examples" / "weight_sync"
QKV, SQUARE = "h.2.attn.c_attn.weight", "h.4.attn.c_proj.weight"


@pytest.fixture(scope="module")
def example():
    try:
        hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        return importlib.import_module("weight_sync")


@pytest.fixture(scope="module")
def sync(example, tmp_path_factory):
    torch.set_num_threads(1)
    trainer, folder = example.gpt2.trainer(), tmp_path_factory.mktemp("distilgpt2")
    old = example.gpt2.generator().state_dict()
    example.train_step(trainer, torch.optim.AdamW(trainer.parameters(), lr=1e-6))

    def check(target):
        example.write_shards(target, folder)
        return verify_synced(trainer, folder, previous=old, map=example.MAP)

    yield SimpleNamespace(old=old, new=example.export(trainer), check=check)
    shutil.rmtree(folder)


def test_the_right_sync_passes(sync):
    sync.check(sync.new).assert_ok()


def test_no_sync_is_caught_though_the_default_tolerance_passes_it(sync):
    torch.testing.assert_close(sync.old, {name: tensor.bfloat16() for name, tensor in sync.new.items()})
    result = sync.check(sync.old)
    assert result.diagnosis == ("no sync: the target is as it was",)
    sizes = [sync.old[row.tensor].numel() for row in result.rows]
    assert 0.008 < np.average([row.share for row in result.rows], weights=sizes) < 0.009


def test_one_stale_shard(sync):
    third = {name: sync.old[name] for name in list(sync.new)[38:57]}
    assert sync.check(sync.new | third).diagnosis == ("stale shard: model-00003-of-00004.safetensors",)


@pytest.mark.parametrize(
    ("cause", "name", "mistake"),
    [
        ("stale", QKV, lambda new, old: old),
        ("partly stale", QKV, lambda new, old: torch.cat([new[:384], old[384:]])),
        (
            "parts in the order k, q, v",
            QKV,
            lambda new, old: torch.cat([new.chunk(3, 1)[i] for i in (1, 0, 2)], 1),
        ),
        ("transposed", SQUARE, lambda new, old: new.T),
    ],
    ids=["stale", "half stale", "k, q, v", "transposed"],
)
def test_one_bad_tensor(sync, cause, name, mistake):
    result = sync.check(sync.new | {name: mistake(sync.new[name], sync.old[name])})
    assert (result.status, result.diagnosis) == ("fail", (f"{cause}: {name}",))


@pytest.mark.parametrize(
    ("cause", "cast"),
    [
        ("truncating cast", lambda tensor: (tensor.view(torch.int32) & -0x10000).view(torch.float32)),
        ("cast through fp16", lambda tensor: tensor.half()),
    ],
    ids=["truncating", "through fp16"],
)
def test_a_bad_cast(sync, cause, cast):
    result = sync.check({name: cast(tensor) for name, tensor in sync.new.items()})
    assert [(row.state, row.cause) for row in result.rows] == [("wrong", cause)] * 76


@pytest.mark.full
def test_the_example_runs_in_two_processes(example):
    done = subprocess.run([sys.executable, example.__file__], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    verdicts = [line.split(":")[0] for line in done.stdout.splitlines() if line.startswith(("PASS", "FAIL"))]
    assert verdicts == ["PASS  changed", "PASS  synced", "PASS  changed", "FAIL  synced"]
