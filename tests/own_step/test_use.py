"""What `verify_step` takes, what it leaves alone, and what it says."""

import copy
import json
import random
import resource
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner
from manual import ROOT, blocks
from own_steps import Applying, F, adamw, classified, examples, mlp, nn, torch, training
from verdicts import assert_right, assert_undecided, assert_wrong, each_of

import conformance
from conformance.cli import main
from conformance.errors import InputError
from conformance.frameworks import random_state


def test_the_callers_objects_and_generators_are_left_as_they_were():
    template, teacher = mlp(nn.Dropout(0.2)), mlp(nn.BatchNorm1d(8)).eval().requires_grad_(False)
    noise, log = torch.Generator().manual_seed(5), []
    data = torch.utils.data.TensorDataset(*examples(32))
    loader = torch.utils.data.DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(6))

    def loss(run, batch):
        batch[0] += torch.randn(batch[0].shape, generator=noise) * random.random() * np.random.rand()
        log.append(len(log))
        return F.cross_entropy(run["model"](batch[0]), teacher(batch[0]).softmax(1))

    def state():
        held = (template.state_dict(), teacher.state_dict(), noise.get_state(), loader.generator.get_state())
        dtypes = [each.dtype for each in (*template.parameters(), *teacher.parameters())]
        return random_state.fingerprint([held, data.tensors, random_state.get_states()]), dtypes, list(log)

    arguments = training(model=lambda: copy.deepcopy(template), loss=loss) | {"batches": loader}
    before = state()
    assert_right(arguments)
    assert state() == before
    assert all(each.grad is None for each in template.parameters())


def test_a_shared_teacher_that_nobody_froze_is_left_as_it_was():
    def loss(run, batch):
        with torch.no_grad():
            target = run["teacher"](batch[0])
        return F.mse_loss(run["model"](batch[0]), target)

    before = copy.deepcopy(teacher := mlp().eval())
    assert_right(training(loss=loss, parts={"teacher": lambda _: teacher}))
    assert all(map(torch.equal, teacher.parameters(), before.parameters()))


def test_a_step_that_raises_leaves_pytorch_as_it_was():
    def hooks():
        clip = nn.utils.clip_grad_norm_.__closure__[0].cell_contents
        return (
            torch.autograd._engine_run_backward,
            torch.amp.GradScaler.scale,
            clip,
            torch.get_default_dtype(),
        )

    calls, before = iter(range(2)).__next__, hooks()
    with pytest.raises(StopIteration):
        conformance.verify_step(**training("zero backward step", lambda _: calls()))
    assert hooks() == before
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks


@dataclass
class Run:
    net: nn.Module
    opt: torch.optim.Optimizer


def test_a_run_may_be_an_object_and_a_batch_an_index():
    def step(run, index):
        inputs, labels = (
            torch.randn(8, 6, generator=torch.Generator().manual_seed(index)),
            torch.arange(8) % 4,
        )
        (loss := F.cross_entropy(run.net(inputs), labels)).backward()
        run.opt.step()
        run.opt.zero_grad()
        return {"loss": loss}

    assert_right({"build": lambda: Run(net := mlp(), adamw(net)), "step": step, "batches": range(10**9)})


SHARED = mlp()
BAD = {
    "no batches": ({"batches": []}, "batches is empty"),
    "one batch": ({"batches": {"x": 1}}, "give a list of batches"),
    "no step": ({"step": None}, "takes build=, step= and batches="),
    "step of one argument": ({"step": lambda batch: None}, "step"),
    "build returns nothing": ({"build": lambda: None}, "same run|no PyTorch parameters"),
    "build returns the caller's model": (training(model=lambda: SHARED), "returned the same"),
    "step trains another model": (
        training(loss=lambda _, batch: classified({"model": SHARED}, batch)),
        "other parameters",
    ),
    "misspelt setting": ({"settings": {"clipnorm": 1}}, "did you mean 'clip_norm'"),
    "misspelt declaration": ({"deliberate": ["paddin"]}, "did you mean 'padding'"),
    "declaration that is no list": ({"deliberate": "padding"}, "list of names"),
}


@each_of(BAD)
def test_bad_input(row):
    with pytest.raises(InputError, match=row[1]):
        conformance.verify_step(**training() | row[0])
    assert SHARED[0].weight.grad is None


def test_a_detached_loss_fails():
    assert_wrong(training(loss=lambda *given: classified(*given).detach().requires_grad_()), "loss detached")


def test_an_operation_without_float64_is_no_pass():
    def narrow(x):
        if x.dtype == torch.float64:
            raise NotImplementedError("this kernel has no float64")
        return x.tanh()

    result = assert_undecided(training(model=lambda: mlp(Applying(narrow))), "derivative")
    assert {"update", "rows"} <= {row.group for row in result.rows if row.ok}


LARGE = """
import resource, sys, psutil, torch, conformance
from own_steps import *

conformance.verify_step(**training())
limit = psutil.Process().memory_info().vms + 450 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
wide = lambda: nn.Sequential(nn.Linear(6, 3500), nn.GELU(), nn.Linear(3500, 3500), nn.Linear(3500, 4))
for settings in ({}, {"clip_norm": 0.01}):
    print(conformance.verify_step(**training(model=wide, optimizer=sgd, settings=settings)))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's limit on memory")
def test_a_model_too_large_for_float64_is_told_so_and_gets_the_other_checks():
    done = subprocess.run(
        [sys.executable, "-c", LARGE], cwd=ROOT / "tests/support", capture_output=True, text=True
    )
    undecided, _, wrong = done.stdout.partition("FAIL")
    assert undecided.startswith("INCONCLUSIVE"), done.stdout + done.stderr
    assert "too large for float64" in undecided
    assert "parameters, clip, update, rows" in undecided
    assert "has no effect" in wrong, done.stderr


def test_long_work_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("conformance.steps.verifying.progress._PAUSE", 0)
    assert_right(training())
    printed = capsys.readouterr()
    assert "verify_step: derivative, check 8 of 18" in printed.err
    assert not printed.out


EXAMPLE = blocks("docs/own-step.md", "python")[0].rpartition("conformance.verify_step")[0]
CLIP = 'torch.nn.utils.clip_grad_norm_(run["model"].parameters(), 1.0)'
FILES = {
    "right": (EXAMPLE + "print('hello')", 0, "pass"),
    "saved on Windows": ("\ufeff" + EXAMPLE.replace("\n", "\r\n"), 0, "pass"),
    "wrong": (EXAMPLE + "settings = {'clip_norm': 0.01}", 1, "fail"),
    "gradient changed by hand": (
        EXAMPLE.replace(CLIP, 'run["model"][0].weight.grad.abs_()'),
        3,
        "inconclusive",
    ),
    "no batches": (EXAMPLE.replace("batches", "data"), 2, "does not define batches"),
    "syntax": ("def build(:", 2, "SyntaxError"),
    "step raises": (EXAMPLE.replace("batch[1]", "batch[2]"), 2, "IndexError"),
}


@each_of(FILES)
def test_the_command(row, tmp_path, monkeypatch):
    text, exit_status, said = row
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "train.py").write_bytes(text.encode())
    done = CliRunner().invoke(main, ["check", str(file), "--json"])
    assert done.exit_code == exit_status, done.output
    assert said in (done.stderr if exit_status == 2 else json.loads(done.stdout)["status"])
