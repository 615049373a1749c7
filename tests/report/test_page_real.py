"""The HTML report of real runs and real checks, in headless Chromium."""

import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from itertools import permutations
from pathlib import Path
from urllib.parse import parse_qsl

import pytest
from harness import conformance

from conformance.report.folders import read_runs
from conformance.report.page.addresses import topic

pytestmark = pytest.mark.slow

FLAWED = Path(__file__).parents[1] / "support/flawed_adapter.py"
HIGH_RATE = """
import torch
from conformance.adapters.torch import ADAPTER

step = torch.optim.AdamW.step

def high_rate(self):
    for group in self.param_groups:
        group["lr"] *= 1.001
    step(self)
    for group in self.param_groups:
        group["lr"] /= 1.001

torch.optim.AdamW.step = high_rate
"""
CASES = (
    "adamw/mlp or llama/block or params/groups-adamw or params/frozen-adamw or sgd/nesterov or rmsprop/mlp "
    "or lion/mlp"
)
TRAIN = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.middle, self.stem = nn.Linear(4, 1), nn.Linear(4, 4), nn.Linear(3, 4)

    def forward(self, x):
        x = self.middle(self.stem(x).tanh())
        return self.head(x * x.detach())

def build():
    torch.manual_seed(0)
    return {"model": (model := Model()), "optimizer": torch.optim.SGD(model.parameters(), 0.1)}

def step(run, batch):
    run["optimizer"].zero_grad()
    (loss := run["model"](batch).square().mean()).backward()
    run["optimizer"].step()
    return loss

batches = list(torch.linspace(-1, 1, 45).view(3, 5, 3))
"""


def document_of(*sources):
    return json.loads(conformance("report", *sources, "--format", "json").stdout)


def rerun(command, folder):
    """Its exit status and its results."""
    program, *arguments = shlex.split(command)
    assert program == "conformance"
    ran = conformance(*arguments, cwd=folder)
    (run,) = read_runs([folder / "rerun"])
    return ran.returncode, [(each.case, each.mode, each.status) for each in run.results]


def topics_of(document):
    """For each result, the causes and the remarks that it counts towards."""
    found = [set() for _ in document["results"]]
    for cause in document["causes"]:
        name = topic("cause 1", cause["text"])
        for place in cause["results"]:
            found[place] |= {name, topic("presumed", name)} if place in cause["presumed"] else {name}
    for own, result in zip(found, document["results"], strict=True):
        for heading, key in {"Conventions": "conventions", "Known bugs": "known_bugs"}.items():
            own |= {topic(heading, each.partition(":")[0]) for each in result[key]}
        own |= {
            topic("Unsupported", result["message"]),
            *(topic("Stale declarations", x) for x in result["stale"]),
        }
    return found


def counted_in(document, address):
    wanted = dict(parse_qsl(address.partition("#")[2])).items()
    facts = (
        {("view", "cases"), ("run", document["runs"][result["run"]]["title"]), ("status", result["status"])}
        | {("family", result["case"].partition("/")[0]), *(("about", each) for each in topics)}
        | ({("status", "wrong")} if result["status"] in ("fail", "error") else set())
        for result, topics in zip(document["results"], topics_of(document), strict=True)
    )
    return sum(wanted <= each for each in facts)


def assert_every_count_is_the_json_s(page, document):
    results, titles = document["results"], [run["title"] for run in document["runs"]]
    page.follow("Summary")
    wrong = sum(each["status"] == "fail" for each in results)
    assert page.find("h1").text == f"{wrong} of {len(results)} results are wrong"
    for place, title in enumerate(titles):
        own = [each for each in results if each["run"] == place]
        listed = page.texts(f"#runs article:nth-child({place + 1}) li")
        assert {x.split()[2]: int(x.split()[1]) for x in listed} == Counter(each["status"] for each in own)
        for stage, figure in enumerate(("forward", "gradient", "buffers", "update", "reference"), start=1):
            judged = [(x["status"], x["stages"][figure]["ok"]) for x in own if figure in x["stages"]]
            right, over = sum(x in ("pass", "convention") for x, _ in judged), sum(not ok for _, ok in judged)
            plots = f"#error .stages:nth-of-type({place + 1}) figure:nth-of-type({stage}) svg"
            labels = [each.accessible_name for each in page.browser.find_elements("css selector", plots)]
            assert labels == [f"{right} pass, {over} over the bound"] * bool(judged), title
            assert page.texts(f"{plots} .beyond") == [str(over)] * bool(over)

    links = set()
    for start, end in permutations(titles):
        page.run(
            "location.hash = new URLSearchParams(arguments[0])", {"view": "porting", "from": start, "to": end}
        )
        page.until(lambda start=start: page.texts("#port h4")[:1] == [start])
        found = "return [...document.querySelectorAll('.count')].map((x) => [x.hash, x.textContent])"
        links |= {(address, int(re.search(r"\d+", text)[0])) for address, text in page.run(found)}
    kinds = {key for address, _ in links for key, _ in parse_qsl(address[1:])}
    assert kinds == {"view", "run", "status", "about", "family"}
    assert {(address, counted_in(document, address)) for address, _ in links} == links
    for address, number in {*links, ("#view=cases", len(results))}:
        listed = page.run("location.hash = arguments[0]; draw(); return shown.textContent", address)
        assert listed.startswith(f"{number} result"), address


def test_runs_in_several_modes_with_one_planted_fault(page, tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("optax")
    (tmp_path / "high rate.py").write_text(HIGH_RATE)
    for backend, modes in {"high rate.py": ("eager", "foreach", "fused"), "jax": ("jit",)}.items():
        options = [word for mode in modes for word in ("--mode", mode)]
        cases = CASES if len(modes) > 1 else "adamw/mlp or rmsprop/mlp or rprop/mlp"
        conformance("run", backend, *options, "-k", f"({cases}) and not scaler", cwd=tmp_path)
    page.open(tmp_path / "results")

    assert page.texts(".cause h3 span") == ["AdamW.lr is 1.001 times the right value"]
    assert page.texts(".cause .stages") == ["update"]
    assert {each.split()[0] for each in page.texts(".families .each")} == {"adamw", "llama", "params"}
    assert rerun(page.copy(".cause"), tmp_path) == (1, [("adamw/mlp", "eager", "fail")])

    page.follow("Porting")
    assert page.texts("#port h4")[:2] == ["torch cpu", "jax cpu"]
    momentum, root = (
        next(each for each in page.texts(".difference") if each.startswith(subject))
        for subject in ("BatchNorm's momentum", "RMSprop's denominator")
    )
    assert re.search(
        r"\(1 − momentum\) · running.*\(1 − momentum\) · batch.*Flax's momentum is 1 - momentum", momentum
    )
    assert re.search(r"√v \+ eps.*results show.*√\(v \+ eps\).*Remedy: pass eps_in_sqrt=False", root)

    assert_every_count_is_the_json_s(page, document_of(tmp_path / "results"))

    page.visit(f"{page.file.as_uri()}#case=sgd/nesterov&on=torch+cpu&in=foreach")
    (tmp_path / "rerun").rename(tmp_path / "first")
    assert rerun(page.copy("#rerun"), tmp_path) == (0, [("sgd/nesterov", "foreach", "known")])
    (tmp_path / "copied.py").write_text(page.copy(".known-bug"))
    ran = subprocess.run(
        [sys.executable, "copied.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert ("expected" in ran.stdout, "AssertionError" in ran.stderr) == (True, True)


def test_campaigns_show_their_seeds_and_findings(page, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAWS", "tail")
    for seed in (2, 3):  # the flaw is in the first draws of only the second
        conformance("fuzz", FLAWED, "--mode", "eager", "--minutes", 1e-6, "--seed", seed, cwd=tmp_path)
    page.open(tmp_path / "fuzzed")
    assert [title.partition(" (")[2] for title in page.texts("#runs h2")] == ["seed 2)", "seed 3)"]
    (finding,) = document_of(tmp_path / "fuzzed")["runs"][1]["campaign"]["findings"]
    assert page.texts(".cause h3 .count")[0].split()[0] == str(len(finding["draws"]))
    assert "smallest case: wrong at stage gradient" in page.find(".cause").text
    assert rerun(page.copy(".cause"), tmp_path) == (1, [(f"fuzz/{finding['name']}", "eager", "fail")])


def test_a_user_s_step_is_plotted_in_running_order(page, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "step.json").write_text(
        conformance("check", "train.py", "--json", cwd=tmp_path).stdout, "utf-8"
    )
    page.open(tmp_path / "step.json")
    assert page.texts(".check h2, .first-wrong") == ["✕ step.json: fail, at stage gradient", "middle"]
    page.find(".by-layer summary").click()
    assert [row.split()[0] for row in page.texts(".by-layer tbody tr")] == ["stem✕", "middle✕", "head✓"]
    rows = document_of(tmp_path / "step.json")["checks"][0]["result"]["rows"]
    counts = [int(each.split()[0]) for each in page.texts(".wrong summary, .right summary")]
    assert counts == [sum(not row["ok"] for row in rows), sum(row["ok"] for row in rows)]
