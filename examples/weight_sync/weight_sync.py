"""A trainer pushes distilgpt2 to a generator in another process, and checks that it arrived.

    pip install torch huggingface-hub
    python examples/weight_sync/weight_sync.py

The generator answers with digests, so the check moves kilobytes, not the model. In the second
round it skips a shard.
"""

import json
import multiprocessing
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import gpt2
import torch
from safetensors.torch import load_file, save_file

import conformance

MAP = Path(__file__).with_name("map.toml")
SHARDS = 4
# "The quick brown fox jumps over the lazy dog."
TOKENS = torch.tensor([464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13])


def train_step(model: gpt2.GPT2, optimizer: torch.optim.Optimizer) -> None:
    torch.nn.functional.cross_entropy(model(TOKENS[:-1]), TOKENS[1:]).backward()
    optimizer.step()
    optimizer.zero_grad()


def export(model: gpt2.GPT2) -> dict[str, torch.Tensor]:
    """The trainer's weights in the generator's layout. This is the kind of code that the check checks."""
    state = model.state_dict()
    for q in [name for name in state if ".q." in name]:
        parts = [state.pop(q.replace(".q.", f".{part}.")) for part in "qkv"]
        state[q.replace(".q.", ".c_attn.")] = torch.cat(parts)
    return {name: tensor.t() if ".c_" in name else tensor for name, tensor in sorted(state.items())}


def write_shards(state: dict[str, torch.Tensor], folder: Path) -> None:
    weight_map = {
        name: f"model-{1 + index * SHARDS // len(state):05}-of-{SHARDS:05}.safetensors"
        for index, name in enumerate(state)
    }
    for shard in set(weight_map.values()):
        names = [name for name in state if weight_map[name] == shard]
        save_file({name: state[name].bfloat16().contiguous() for name in names}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def serve(trainer: Connection) -> None:
    """The generator: loads the shards that it is sent, and answers with digests of what it holds."""
    torch.set_num_threads(1)
    model = gpt2.generator()
    trainer.send(conformance.snapshot(model, digest=True))
    for shards in iter(trainer.recv, None):
        for shard in shards:
            model.load_state_dict(load_file(shard), strict=False)
        trainer.send(conformance.snapshot(model, digest=True))


def main() -> None:
    torch.set_num_threads(1)
    model = gpt2.trainer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    generator, its_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(its_end,), daemon=True)
    process.start()
    its_end.close()
    held = generator.recv()
    print("the generator's digests:", held)

    with tempfile.TemporaryDirectory() as folder:
        for skipped in (0, 1):
            before = conformance.snapshot(model, digest=True)
            train_step(model, optimizer)
            print(conformance.verify_changed(before, model))

            write_shards(export(model), Path(folder))
            generator.send(sorted(Path(folder).glob("*.safetensors"))[skipped:])
            previous, held = held, generator.recv()
            print(conformance.verify_synced(model, held, previous=previous, map=MAP))
    generator.send(None)
    process.join()


if __name__ == "__main__":
    main()
