import json

import numpy as np
import pytest
from click.testing import CliRunner

from conformance.cli import main
from conformance.tensors.formats.safetensors_file import write_arrays


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: np.asarray(rng.standard_normal(shape), np.float32)


@pytest.fixture
def command():
    return lambda *arguments: CliRunner().invoke(
        main, ["weights", *map(str, arguments)], catch_exceptions=False
    )


@pytest.fixture
def saved(tmp_path):
    def save(name, arrays):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        write_arrays(path, arrays, {})
        return path

    return save


@pytest.fixture
def sharded(tmp_path, saved):
    def save(name, *shards):
        files = {f"model-{i:05}-of-{len(shards):05}.safetensors": shard for i, shard in enumerate(shards, 1)}
        for file, arrays in files.items():
            saved(f"{name}/{file}", arrays)
        weight_map = {tensor: file for file, arrays in files.items() for tensor in arrays}
        (tmp_path / name / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return tmp_path / name

    return save


@pytest.fixture
def map_file(tmp_path):
    def write(text):
        (tmp_path / "map.toml").write_text(text, "utf-8")
        return tmp_path / "map.toml"

    return write
