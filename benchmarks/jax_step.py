"""Time and memory of `verify_step` on the Flax GPT-2 of examples/ports, over those of one jitted step.

It has distilgpt2's size and fresh weights. Needs Linux and 16 GB of memory, and downloads the tokenizer.
"""

import resource
import sys
import time
from pathlib import Path

import jax
import optax

import conformance

sys.path.insert(0, str(Path(__file__).parents[1] / "examples/ports"))
import gpt2_flax
import sizes

SIZE = sizes.REAL["gpt2"]
MODEL, OPTIMIZER, BATCHES = gpt2_flax.Model(SIZE), gpt2_flax.optimizer(), sizes.batches(SIZE, 0, 3)
START = jax.jit(MODEL.init)(jax.random.key(0), *BATCHES[0])["params"]


@jax.jit
def update(params, opt_state, batch):
    loss, grads = jax.value_and_grad(lambda params: MODEL.apply({"params": params}, *batch))(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def build():
    return {"params": START, "opt_state": OPTIMIZER.init(START)}


def step(run, batch):
    run["params"], run["opt_state"], loss = jax.block_until_ready(update(*run.values(), batch))
    return loss


def measured(work):
    """Seconds, and the process's peak so far in GiB."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    step(run := build(), BATCHES[0])
    one = measured(lambda: step(run, BATCHES[1]))
    run.clear()
    check = measured(lambda: conformance.verify_step(build=build, step=step, batches=BATCHES).assert_ok())
    print(f"one step     {one[0]:6.1f} s  {one[1]:.2f} GiB")
    print(f"verify_step  {check[0]:6.1f} s  {check[1]:.2f} GiB")
    print(f"ratio        {check[0] / one[0]:6.1f}    {check[1] / one[1]:.2f}")


if __name__ == "__main__":
    main()
