"""What one large case of a user's costs in CPU time, from empty caches, as ratios within this one run.

python benchmarks/large_case.py [gpt] [gpt-clipped] [convnet]
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does

from click.testing import CliRunner

from conformance.cli import main, subcommand
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.step import simulate
from conformance.runner.case_files import load_cases
from conformance.spec.inputs import generate

FILE = """
from conformance.spec import *

def block(name, width):
    mlp = Linear(name + ".up", width, 4 * width), GELU(), Linear(name + ".down", 4 * width, width)
    return (
        Residual((LayerNorm(name + ".ln1", width), Attention(name + ".attn", width, 4, causal=True))),
        Residual((LayerNorm(name + ".ln2", width), *mlp)),
    )

def gpt(width):
    start = Embedding("tokens", 101, width), Positions("positions", 32, width)
    end = LayerNorm("ln", width), Linear("head", width, 101, bias=False)
    return dict(model=(*start, *block("a", width), *block("b", width), *end), data=Data((8, 32)))

def stage(name, inputs, outputs):
    conv = Conv(name, inputs, outputs, (3, 3), padding=1)
    return conv, BatchNorm(name + ".bn", outputs), ReLU(), MaxPool((2, 2), 2)

def convnet(width):
    model = *stage("a", 3, width), *stage("b", width, 2 * width), Flatten(), Linear("fc", 32 * width, 46)
    return dict(model=model, data=Data((8, 3, 16, 16)))

CASES = [Case(name="large", loss=CrossEntropy(), optimizer=AdamW(lr=3e-4, weight_decay=0.1), steps=3, {})]
"""

# Widths for about 67,000, 250,000 and 1,000,000 parameters
MODELS = {
    "gpt": ("**gpt({})", (48, 96, 200)),
    "gpt-clipped": ("**gpt({}), clip=ClipNorm(1.0)", (48, 96, 200)),
    "convnet": ("**convnet({})", (32, 83, 198)),
}
COMMANDS = {"references update": ("references", "update"), "run torch": ("run", "torch")}


class Cost(NamedTuple):
    ours: float  # this process: the oracle, the judge and the files
    workers: float  # theirs: starting the frameworks, compiling, and the steps


def spent() -> Cost:
    times = os.times()
    return Cost(times.user + times.system, times.children_user + times.children_system)


def cost(*arguments: str) -> Cost:
    before = spent()
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return Cost(*(now - then for now, then in zip(spent(), before, strict=True)))


def floor(file: Path) -> tuple[int, float]:
    """The case's parameters, and what its steps cost the oracle with no noise and no judge."""
    (case,) = load_cases(file).cases.values()
    inputs, seconds = generate(case), []
    for _ in range(3):
        before = spent().ours
        simulate(case, inputs, Arithmetic())
        seconds.append(spent().ours - before)
    return sum(x.size for x in inputs.state.params.values()), min(seconds)


def measure(model: str) -> None:
    fields, widths = MODELS[model]
    per_parameter: dict[str, list[float]] = {label: [] for label in COMMANDS}
    for width in widths:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            (file := Path(folder, "large.py")).write_text(FILE.format(fields.format(width)), "utf-8")
            parameters, plain = floor(file)
            print(f"{model}, {parameters:,} parameters; the floor is {plain:.2f} s")
            for label, command in COMMANDS.items():
                out = ("--out", folder) if "run" in command else ()
                ours, workers = cost(*command, "--cases", str(file), *out)
                per_parameter[label].append(ours / parameters)
                print(f"  {label}: {ours:.1f} s, {1e6 * ours / parameters:.1f} µs per parameter, ", end="")
                print(f"{ours / plain:.0f} × the floor, {ours / workers:.2f} × the workers' {workers:.1f} s")
    for label, (smallest, *_, largest) in per_parameter.items():
        print(f"{label}, per parameter, largest / smallest: {largest / smallest:.2f} (target: at most 1)")


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= MODELS.keys():
        sys.exit(__doc__)
    for name, *_ in COMMANDS.values():
        subcommand(name)
    print(f"starting Python and importing this package: {spent().ours:.1f} s")
    for name in sys.argv[1:] or MODELS:
        measure(name)
