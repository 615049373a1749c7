"""The examples of docs/weights.md, as they stand there."""

import copy

import numpy as np
import pytest
from manual import blocks

import conformance


def test_the_python_examples(torch, capsys):
    opening, resume = blocks("docs/weights.md", "python")
    names = {}
    exec(resume, names)
    assert f"# {capsys.readouterr().out}" == resume.splitlines(keepends=True)[-1]

    def load(run, path):
        for name, state in torch.load(path).items():
            run[name].load_state_dict(state)

    run = names["build"]()
    names |= {
        "model": run["model"],
        "trainer": run["model"],
        "generator": copy.deepcopy(run["model"]).bfloat16(),
        "train_step": lambda: [names["step"](run, index) for index in range(3)],
        "sync": lambda source, target: target.load_state_dict(source.state_dict()),
        "load": load,
    }
    exec(opening, names)
    with pytest.raises(AssertionError, match="no sync"):
        exec(opening, names | {"sync": lambda *_: None})


def test_the_map(map_file, normal):
    (text,) = blocks("docs/weights.md", "toml")
    parts = {f"h.0.{name}.weight": normal(2, 3) for name in "qkv"}
    source = parts | {"transformer.wte": normal(4), "h.0.attn.bias": normal(1)}
    target = {"h.0.qkv.weight": np.concatenate(list(parts.values())).T, "wte": source["transformer.wte"]}
    conformance.verify_synced(source, target, map=map_file(text)).assert_ok()
