"""Records and compares the references and their ports. Exits 1 unless the verdicts are as they should be."""

import argparse
import copy
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import flax_loop
import gpt2_flax
import gpt2_torch
import jax
import resnet_flax
import resnet_torch
import sizes
from mistakes import MISTAKES

import conformance

PORTS = {"resnet": (resnet_torch, resnet_flax), "gpt2": (gpt2_torch, gpt2_flax)}


class Port:
    def __init__(self, name, folder, *, small, steps=2):
        self.torch, self.flax = PORTS[name]
        self.size = (sizes.SMALL if small else sizes.REAL)[name]
        self.folder, self.steps = Path(folder), steps
        self.model, self.optimizer = self.torch.build(self.size), self.flax.optimizer()
        rules = Path(__file__).with_name(f"{name}.toml").read_text("utf-8")
        if name == "gpt2":
            rules = rules.replace("768", str(self.size.width))
        self.map = self.folder / "map.toml"
        self.map.write_text(rules, "utf-8")
        self.weights = conformance.convert_weights(self.model, self.map)

    def record_reference(self, seed):
        self.batches = sizes.batches(self.size, seed, self.steps)
        self.torch.record(self.folder / "torch", copy.deepcopy(self.model), self.batches)

    def check(self, model=None, optimizer=None):
        model = self.flax.Model(self.size, **model or {})
        optimizer = self.flax.optimizer(**optimizer) if optimizer else self.optimizer
        flax_loop.record(self.folder / "flax", model, optimizer, self.weights, self.batches)
        # Tensors are paired by value. Fresh gains tie, and a wrong model's gradients cannot tell them apart.
        needs_map = model != self.flax.Model(self.size) and not self.size.pretrained
        return conformance.compare(
            self.folder / "torch", self.folder / "flax", map=self.map if needs_map else None
        )


def reach(verdict):
    return next((line for line in verdict.untested if "as rounding may do" in line), "")


def correct_port_holds(port, count):
    tally = Counter()
    for seed in range(count):
        port.record_reference(seed)
        verdict = port.check()
        tally[verdict.status] += 1
        first = [row for row in verdict.rows if row.step == 1 and row.stage != "update"]
        later = max(
            (row.gap or 0 for row in verdict.rows if row.stage == "gradient" and row.step > 1), default=0
        )
        scores = (
            f"worst score {max(row.score or 0 for row in first):.1f}; gap after the first step {later:.1e}"
        )
        print(f"  batch {seed}: {verdict.status}; {scores}; {reach(verdict)}", flush=True)
        if not verdict.ok:
            print(verdict)
    print(f"  {dict(tally)}")
    return tally["pass"] == count


def mistakes_are_caught(port, mistakes):
    port.record_reference(0)
    caught = named = 0
    for mistake in mistakes:
        verdict = port.check(mistake.model, mistake.optimizer)
        is_caught = (verdict.status, verdict.stage) == ("fail", mistake.stage)
        found = "; ".join(verdict.diagnosis) or verdict.layer
        caught += is_caught
        named += is_caught and any(mistake.cause in cause for cause in verdict.diagnosis if mistake.cause)
        score = max(
            row.score or 0 for row in verdict.rows if row.stage in ("forward", "gradient") and row.step == 1
        )
        print(f"  {mistake.name}: {verdict.status} at {verdict.stage}: {found}", flush=True)
        print(f"    worst score of the loss and the gradients {score:.3g}")
    print(f"  {caught} of {len(mistakes)} caught at the right stage, {named} with the cause named")
    return caught == len(mistakes) and named == sum(mistake.cause is not None for mistake in mistakes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["correct", "mistakes", "all"])
    parser.add_argument("--port", choices=PORTS, action="append", help="Default: both.")
    parser.add_argument("--small", action="store_true", help="Cut-down models, with no download.")
    parser.add_argument("--batches", type=int, default=15)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="Leave the last recordings here.")
    options = parser.parse_args()
    holds = True
    checks = ["correct", "mistakes"] if options.what == "all" else [options.what]
    for what, name in product(checks, options.port or PORTS):
        print(f"{name}, {what}")
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            port = Port(name, folder, small=options.small, steps=options.steps)
            if what == "correct":
                holds &= correct_port_holds(port, options.batches)
            else:
                # Each mistake is compiled anew, which for a small model is nearly all of the time.
                jax.config.update("jax_disable_most_optimizations", options.small)
                holds &= mistakes_are_caught(port, [each for each in MISTAKES if each.port == name])
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
