import contextlib
import shutil
from pathlib import Path

import pytest
import unruly_adapter
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.cases import catalogue, is_small
from conformance.cases.nets import MLP
from conformance.curation.references import Refused, check_references, update_references
from conformance.errors import InputError
from conformance.oracle import optimizers
from conformance.report.paths import without_paths
from conformance.runner.case_files import CaseSet, load_cases
from conformance.runner.engine import Engine
from conformance.runner.plan import jobs
from conformance.runner.references import References
from conformance.spec import SGD

CASE = catalogue()["adamw/mlp"]


def nothing():
    pass


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def among(folder):
    return CaseSet(catalogue(), References(folder))


def problems(folder, case=CASE):
    return list(check_references([case], among(folder), nothing))


def update(folder, case=CASE, witnesses=("numpy",)):
    return update_references([case], among(folder), nothing, witnesses)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    assert update(folder) == ["adamw/mlp: new"]
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "references")


@pytest.mark.slow
def test_the_stored_references_are_current_and_small():
    stored = References()
    assert not list(check_references(list(filter(is_small, catalogue().values())), load_cases(), nothing))
    assert sum(path.stat().st_size for path in stored.folder.iterdir()) < 15e6


def test_each_stored_reference_has_heard_from_both_witnesses():
    for name, entry in References().entries.items():
        assert sorted(entry.witnesses | entry.absent) == ["jax", "torch"], name


@pytest.mark.parametrize("harm", ["missing", "damaged", "outdated"])
def test_an_unusable_reference_is_an_error_that_names_the_command(folder, harm):
    case, (path,) = CASE, folder.glob("*.safetensors")
    if harm == "missing":
        path.unlink()
    elif harm == "damaged":
        path.write_bytes(path.read_bytes()[:-1] + b"\0")
    else:
        case = MLP.case(CASE.name, optimizer=SGD(lr=0.1))
    before = contents(folder)
    with Engine("numpy", cases=among(folder)) as engine:
        (result,) = engine.results(jobs([(case, "eager")]))
    assert result.status == "error"
    assert harm in result.message
    assert "`conformance references update -k adamw/mlp`" in result.message
    assert list(map(without_paths, problems(folder, case))) == [result.message]
    assert contents(folder) == before
    assert update(folder, case)
    assert not problems(folder, case)
    assert len(contents(folder)) == 2


def test_the_sample_of_format_1_opens():
    sample = References(Path(__file__).with_name("samples") / "references-1")
    assert sample.entries["linear/square"].witnesses["torch"].versions == "torch 2.13.0+cpu"
    assert sorted(sample.stored("linear/square")) == ["loss", "param/fc.bias", "param/fc.weight"]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.integers(0, 400),
    st.integers(0, 8),
    st.binary(max_size=4) | st.sampled_from([b"null", b"[]", b"\\u0000"]),
)
def test_a_mutated_manifest_opens_or_is_refused_cleanly(tmp_path_factory, pristine, at, cut, junk):
    folder = shutil.copytree(pristine, tmp_path_factory.getbasetemp() / "mutated", dirs_exist_ok=True)
    text = (pristine / "manifest.json").read_bytes()
    (folder / "manifest.json").write_bytes(text[:at] + junk + text[at + cut :])
    with contextlib.suppress(InputError):
        assert References(folder).stored(CASE.name)["loss"] == References(pristine).stored(CASE.name)["loss"]


def test_a_damaged_manifest_names_the_command(folder):
    (folder / "manifest.json").write_text("{")
    with pytest.raises(InputError, match="conformance references update"):
        References(folder).digest()


def test_beside_a_merge_conflict_only_every_reference_can_be_updated(folder):
    manifest = folder / "manifest.json"
    manifest.write_text("<<<<<<< ours\n" + manifest.read_text())
    before, other = contents(folder), catalogue()["sgd/mlp"]
    with pytest.raises(InputError, match=r"manifest\.json is missing or damaged.* with no -k"):
        update(folder, other)
    assert contents(folder) == before
    update_references([CASE], CaseSet({CASE.name: CASE}, References(folder)), nothing, ())
    assert not problems(folder)


def test_an_update_of_some_cases_leaves_every_other_file(folder):
    """Such as those of a case that is commented out, or that a merge dropped from the manifest."""
    (stray := folder / "theirs.0123abcd.safetensors").write_bytes(b"theirs")
    some = {name: catalogue()[name] for name in ("sgd/mlp", "lion/mlp")}
    update_references([some["sgd/mlp"]], CaseSet(some, References(folder)), nothing, ())
    assert stray.exists()
    assert not problems(folder)
    assert "adamw/mlp: removed" in update_references(
        [*some.values()], CaseSet(some, References(folder)), nothing, ()
    )
    assert len(list(folder.glob("*.safetensors"))) == 2


def test_a_newer_manifest_is_refused_and_not_overwritten(folder):
    (folder / "manifest.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="format 3 is newer"):
        update(folder)


def test_updating_with_nothing_moved_changes_no_byte(folder):
    before = contents(folder)
    assert update(folder) == []
    assert contents(folder) == before


def test_a_changed_oracle_is_noticed_and_the_witnesses_refuse_it(folder, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(optimizers.decayed, "original", lambda w, lr, decay: w * (1 - 1.0001 * lr * decay))
    before = contents(folder)
    assert "param/fc1.weight moved by " in problems(folder)[0]
    with pytest.raises(Refused, match="FAIL  adamw/mlp  torch cpu remedied  step 1, stage update"):
        update(folder, witnesses=("torch",))
    assert contents(folder) == before


def test_an_update_says_what_moved_and_by_how_much(folder, monkeypatch):
    monkeypatch.setattr(optimizers.decayed, "original", lambda w, *_: w)
    (moved,) = update(folder, witnesses=())
    assert moved.startswith("adamw/mlp: param/fc1.weight moved by 8.9e-05, param/fc1.bias moved by ")


def test_a_witness_that_crashes_stops_the_update(folder, monkeypatch):
    monkeypatch.setenv("UNRULY", '{"adamw/mlp": "raise"}')
    with pytest.raises(Refused, match="kernel not found"):
        update(folder, witnesses=(unruly_adapter.__file__,))


def test_a_case_that_a_skipped_step_would_pass_is_refused(folder):
    with pytest.raises(Refused, match="would pass with no step taken"):
        update(folder, MLP.case("sgd/mlp", optimizer=SGD(lr=1e-9)))


def test_an_update_that_dies_before_its_rename_leaves_the_old_references(folder, monkeypatch):
    def full_disk(*_):
        raise OSError

    monkeypatch.setattr(References, "commit", full_disk)
    with pytest.raises(OSError):  # noqa: PT011
        update(folder, MLP.case(CASE.name, optimizer=SGD(lr=0.1)))
    assert not problems(folder)
