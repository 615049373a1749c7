"""A user's file of cases, and the modules beside it."""

from harness import conformance

NETS = """
from conformance import spec

HEAD = spec.Case(
    name="ours/head",
    model=(spec.Linear("fc", 3, 5),),
    data=spec.Data((7, 3)),
    loss=spec.MSE(),
    optimizer=spec.SGD(lr=0.1),
)
"""


def run_with_module(name, tmp_path):
    (folder := tmp_path / "our cases").mkdir()
    (folder / f"{name}.py").write_text(NETS)
    (folder / "ours.py").write_text(f"from {name} import HEAD\nCASES = [HEAD]")
    return conformance("run", "numpy", "--cases", "our cases/ours.py", "--seeds", 1, cwd=tmp_path)


def test_it_imports_a_module_beside_it_from_any_folder(tmp_path):
    ran = run_with_module("our_nets", tmp_path)
    assert (ran.returncode, "numpy cpu: 1 pass" in ran.stdout) == (0, True), ran


def test_an_installed_module_that_hides_one_beside_it_is_named(tmp_path):
    ran = run_with_module("code", tmp_path)
    assert (ran.returncode, "an installed module hides the code.py beside it" in ran.stderr) == (2, True), ran
