"""The commands of the README and the docs run as written, on fewer cases, and their links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from components import result_of
from harness import conformance
from manual import ROOT, blocks, commands, split_variables

from conformance.curation.references import update_references
from conformance.runner.backends import load_adapter
from conformance.runner.case_files import load_cases

FEW = "lion/mlp or lion/fresh or sgd/dampening or sgd/fresh"  # in the sample of no slow mode
FEWER_THAN = {
    "adamw and not scaler": "adamw/mlp",
    "clip": "clip/norm-sgd",
    "adamw": "adamw/mlp and not scaler",
    "model/": "model/convnet",
}
REWRITES_THE_CHECKOUT = ("conformance", "references", "update")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A folder with the files that the commands mention."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "ours.py").write_text(blocks("docs/cases.md", "python")[0], "utf-8")
    (folder / "norm.py").write_text(blocks("docs/components.md", "python")[0], "utf-8")
    assert conformance("run", "numpy", "-k", "sgd/mlp", cwd=folder).returncode == 0
    for name in ("gpu-results", "old", "here", "there"):
        shutil.copytree(folder / "results", folder / name)
    shutil.make_archive(folder / "gpu-results", "zip", folder / "results")
    conformance("run", "numpy", "-k", "sgd/mlp", "--out", "new", cwd=folder)
    return folder


def frameworks(call):
    if "update" in call or "norm.py" in call:
        return {"torch"}
    return {"jax", "keras", "megengine", "mlx", "torch", "transformers"} & set(
        re.split("[ _]", " ".join(call))
    )


def narrowed(call):
    if call[1] == "fuzz":  # a draw or two in each mode
        return [*call, "--minutes", "1e-6", "--seed", "1"]
    if "norm.py" in call and "-k" not in call:
        return [*call, "-k", "rmsnorm/rows"]
    if "-k" in call:
        return [FEWER_THAN.get(word, word) for word in call]
    if "--all" in call and "--shard" not in call and {"torch", "jax"} & set(call):
        return [*call, "-k", "sgd/fresh", "--shard", "1/8"]  # each mode has a test of its own
    selects = call[0] == "pytest" or call[1] in ("run", "audit", "references")
    return [*call, "-k", FEW] if selects and "--cases" not in call else call


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(call, marks=[pytest.mark.megengine] * ("megengine" in call))
        for call in commands("conformance", "pytest")
        if call != REWRITES_THE_CHECKOUT
    ],
    ids=" ".join,
)
def test_a_command(call, prepared, tmp_path):
    variables, call = split_variables(call)
    for framework in frameworks(call):
        if not find_spec(framework):
            pytest.skip(f"needs {framework}")
    folder = shutil.copytree(prepared, tmp_path / "work")
    if call[1] == "run" and "--cases" in call:
        ours = load_cases(folder / "ours.py")
        update_references(ours.select(None), ours, lambda: None, witnesses=())
    if call[0] == "conformance" and not variables:
        done = conformance(*narrowed(call)[1:], cwd=folder)
    else:
        command = [sys.executable, "-m", *narrowed(call)]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    no_device = "cuda" in call and not pytest.importorskip("torch").cuda.is_available()
    assert done.returncode == (2 if no_device else 0), done.stdout + done.stderr


@pytest.mark.full
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_every_mode_on_cases_outside_its_sample(backend, sound_run):
    pytest.importorskip(backend)
    assert len({result.mode for result in sound_run(backend, "--all", "-k", FEW)}) > 5


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_torchrun_on_one_machine(tmp_path):
    pytest.importorskip("torch")
    (script,) = [block for block in blocks("docs/torch.md", "sh") if "store_type=file" in block]
    script = script.replace("-k adamw", f"-k '{FEWER_THAN['adamw']}'")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"torch cpu: 1 pass" in done.stdout


def test_the_example_of_a_symptom_is_accepted(tmp_path):
    (tmp_path / "ours.toml").write_text(blocks("docs/declarations.md", "toml")[0], "utf-8")
    done = conformance("run", "numpy", "-k", "sgd/mlp", "--known-bugs", "ours.toml", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_components_of_the_manual():
    pytest.importorskip("torch")
    names, statuses = {}, []
    for block, case in zip(
        blocks("docs/components.md", "python"), ("rmsnorm/rows", "adamw/mlp") * 2, strict=True
    ):
        exec(block, names)
        if "ADAPTER" in block:
            statuses.append(result_of(names["ADAPTER"], case).status)
    assert statuses == ["pass", "pass", "inconclusive"]  # the last names a kernel that it does not have


def test_the_models_of_the_manual():
    pytest.importorskip("torch")
    for block in blocks("docs/models.md", "python"):
        exec(block, names := {})
        assert {result_of(load_adapter("torch"), case).status for case in names["CASES"]} == {"pass"}


def test_the_python_in_the_readme(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    import conformance

    def start():
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 3)
        optimizer = torch.optim.AdamW(model.parameters())

        def step(batch):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return model, optimizer, step, list(torch.randn(3, 7, 5))

    monkeypatch.chdir(tmp_path)
    own_step = {}
    model, optimizer, step, batches = start()
    step(batches[0])
    with conformance.record("runs/jax", model, optimizer) as run:  # stands in for the port
        for batch in batches:
            run.step(loss=step(batch), batch=batch)

    model, optimizer, step, batches = start()
    generator = torch.nn.Linear(5, 3).bfloat16()
    names = {
        "model": model,
        "optimizer": optimizer,
        "generator": generator,
        "batches": batches,
        "my_own_step": step,
    }
    for block in (blocks("docs/own-step.md", "python")[0], blocks("README.md", "python")[0]):
        exec(block, own_step)
    exec(blocks("README.md", "python")[1], names | {"conformance": conformance})
    assert (tmp_path / "runs/torch/record.json").exists()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8")))
    only_for_the_site = {"index.md", "api.md", "api-adapter.md", "api-spec.md"}
    assert {page.name for page in ROOT.glob("docs/*.md")} - linked == only_for_the_site


def test_the_api_reference_has_every_public_function():
    import conformance

    shown = re.findall(r"^::: conformance\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(shown) == sorted(conformance.__all__)
