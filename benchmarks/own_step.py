"""Time and memory of `verify_step` on pretrained distilgpt2 with a `Trainer`, over those of one step.

own_step.py [ROWS TOKENS]. Needs Linux, 10 GB of memory and 3 GB of disk, and downloads the model.
"""

import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import conformance

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[1] / "LICENSE"
STEPS = 6


def make_trainer(folder: str, rows: int, tokens: int) -> Trainer:
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text("utf-8")).input_ids)
    windows = ids.unfold(0, tokens, (len(ids) - tokens) // (rows * STEPS))
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=rows, max_steps=STEPS, save_strategy="no", use_cpu=True
    )
    data = [{"input_ids": window, "labels": window} for window in windows]
    return Trainer(GPT2LMHeadModel.from_pretrained(MODEL), arguments, train_dataset=data)


def one_step(trainer: Trainer) -> float:
    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    trainer.add_callback(Clock())
    trainer.train()
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def verified(trainer: Trainer) -> float:
    start = time.perf_counter()
    result = conformance.verify_step(trainer)
    seconds = time.perf_counter() - start
    print(result.summary())
    result.assert_ok()
    return seconds


def measured(work: Callable[[Trainer], float], rows: int, tokens: int) -> tuple[float, float]:
    """Seconds, and the peak in GiB over what the imports take."""
    imports = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as folder:
        seconds = work(make_trainer(folder, rows, tokens))
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - imports) / 2**20


def main(rows: int = 8, tokens: int = 128) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        step, check = (pool.submit(measured, work, rows, tokens).result() for work in (one_step, verified))
    print(f"{rows} rows of {tokens} tokens, on {torch.get_num_threads()} threads")
    print(f"one step     {step[0]:6.1f} s  {step[1]:.2f} GiB")
    print(f"verify_step  {check[0]:6.1f} s  {check[1]:.2f} GiB")
    print(f"ratio        {check[0] / step[0]:6.1f}    {check[1] / step[1]:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
