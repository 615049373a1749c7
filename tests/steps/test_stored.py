"""The folder: no part is taken for the whole, and bad input gets one line."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from by_hand import ADAM, start, train
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from conformance import compare, convert_weights, record
from conformance.errors import InputError
from conformance.spec import SGD
from conformance.steps.recording.batches import Fingerprint, fingerprints
from conformance.steps.recording.stored import open_recording

SAMPLE = Path(__file__).parent / "samples" / "record-1"
FLOATS = [np.dtype(each) for each in ("f2", "f4", "f8", ml_dtypes.bfloat16)]


def test_the_sample_of_format_1_opens(tmp_path):
    reference = shutil.copytree(SAMPLE, tmp_path / "reference")
    verdict = compare(reference, shutil.copytree(SAMPLE, tmp_path / "candidate"))
    assert (verdict.status, verdict.strength) == ("pass", "float64 pair")
    assert {row.stage for row in verdict.rows} == {"setup", "forward", "gradient", "buffers", "update"}


@st.composite
def steps(draw):
    """Parameters at the start, then each step's gradients and parameters: any names, shapes and bits."""
    names = st.text(st.characters(codec="utf-8", exclude_characters="*"), min_size=1, max_size=5)
    layouts = st.tuples(st.sampled_from(FLOATS), array_shapes(min_dims=0, max_side=3))
    model = draw(st.dictionaries(names, layouts, min_size=1, max_size=3))

    def tree():
        return {
            name: draw(arrays(f"u{dtype.itemsize}", shape)).view(dtype).T
            for name, (dtype, shape) in model.items()
        }

    return tree(), [
        (draw(st.floats(allow_subnormal=False)), tree(), tree()) for _ in range(draw(st.integers(1, 2)))
    ]


def bits(tensors):
    loaded = {name: x if isinstance(x, np.ndarray) else x.load() for name, x in tensors.items()}
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in loaded.items()}


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=50)
@given(steps(), st.floats(0, 1e30, allow_subnormal=False))
def test_a_recording_round_trips_and_so_does_its_map(tmp_path_factory, drawn, lr):
    (first, later), folders = drawn, [tmp_path_factory.mktemp("steps") for _ in range(2)]
    for folder in folders:
        with record(folder, params=first, settings={"optimizer": "sgd", "lr": lr}) as run:
            for loss, grads, params in later:
                run.step(loss=loss, grads=grads, params=params)
    found = open_recording(folders[0])
    assert bits(found.start) == bits(first)
    for step, (loss, grads, params) in zip(found.steps, later, strict=True):
        assert repr(step.scalar("loss")) == repr(loss)
        assert (bits(step.under("grad")), bits(step.after)) == (bits(grads), bits(params))
        assert [group.optimizer for group in step.notes.settings.groups] == [SGD(lr=lr)]
    assert compare(*folders).status != "fail"
    assert bits(convert_weights(first, folders[1] / "map.found.toml")) == bits(first)


def test_a_newer_format_is_refused(ref, port):
    manifest = train(port) / "record.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2, "steps": "new"}))
    with pytest.raises(InputError, match="format 2, and this version reads 1"):
        compare(train(ref), port)


@pytest.mark.parametrize("done", [0, 1])
def test_a_loop_that_breaks_leaves_the_old_recording(ref, done):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in ref.rglob("*")}

    train(train(ref) / "float64", dtype=np.float64)
    before, steps = files(), iter([None] * done)
    with pytest.raises(RuntimeError):
        train(ref, spoil=lambda _: next(steps, 0) is None or _raise())
    assert files() == before


def _raise():
    raise RuntimeError


def test_recording_again_removes_the_old_steps_and_float64_run(ref, port):
    train(train(ref, steps=3) / "float64", dtype=np.float64)
    assert compare(train(ref, steps=1), train(port, steps=1)).strength == "plain"
    assert not (ref / "step-2.safetensors").exists()


def test_a_float64_run_recorded_meanwhile_is_kept(ref, port):
    train(ref, steps=1, spoil=lambda _: train(ref / "float64", dtype=np.float64, steps=1))
    assert compare(ref, train(port, steps=1)).strength == "float64 reference"


def test_the_users_own_files_in_a_recording_stay(ref):
    train(train(ref) / "float64", dtype=np.float64)
    own = [ref / name for name in ("step-1000.safetensors", "weights-3.safetensors", "float64/notes.txt")]
    for path in own:
        shutil.copy(ref / "weights-2.safetensors", path)
    saved = own[0].read_bytes()
    train(ref, lr=0.02)
    with pytest.raises(InputError, match=r"weights-3\.safetensors: damaged, or not a recording's"):
        train(ref, steps=3)
    assert [path.read_bytes() for path in own] == [saved] * 3
    assert len(open_recording(ref).steps) == 2


def test_an_edited_map_outlives_comparing_and_recording(ref, port):
    found = train(port) / "map.found.toml"
    compare(train(ref), port), compare(ref, port)
    assert list(port.glob("*.toml")) == [found]
    found.write_text(edited := found.read_text() + "# mine\n")
    compare(ref, train(port)).assert_ok()
    compare(ref, port, map=found).assert_ok()
    assert found.read_text() == edited
    assert sorted(path.name for path in port.glob("*.toml")) == ["map.found-2.toml", "map.found.toml"]


def test_a_batch_leaves_none_of_its_values(ref):
    secrets = {"ids": np.array([7_310_442_913, 7_310_442_958]), "pay": np.float64(81_234.5)}
    train(ref, spoil=lambda step: step.update(batch=secrets))
    step = open_recording(ref).steps[0]
    assert {name.partition("/")[0] for name in step.stored} == {"loss", "grad"}
    assert {name: (x.size, x.code < 4096) for name, x in step.batch.items()} == {
        "batch.ids": (2, True),
        "batch.pay": (1, True),
    }


def test_a_batch_leaves_no_path_that_is_a_key(ref):
    scans = {"/data/secret/a.png": np.ones(2), "C:\\secret\\b.png": np.ones(3)}
    train(ref, spoil=lambda step: step.update(batch={"scans": scans}))
    assert [each.size for each in open_recording(ref).steps[0].batch.values()] == [2, 3]
    assert "secret" not in (ref / "record.json").read_text()


def test_fingerprints_tell_batches_apart_but_not_their_layout_or_rounding():
    random = np.random.default_rng(0)
    draws = (lambda: random.normal(size=(40, 50)), lambda: random.integers(50_000, size=(2, 12)))
    for draw in draws:
        batches = [draw() for _ in range(200)]
        found = [fingerprints(each)["batch"] for each in batches]
        alike = [fingerprints(np.nextafter(each.T.astype("f"), np.inf))["batch"] for each in batches]
        assert all(map(Fingerprint.matches, found, alike))
        assert sum(map(Fingerprint.matches, found, found[1:])) <= 1


def test_the_batches_of_a_recording_that_holds_their_values_are_still_compared(port, tmp_path):
    released = shutil.copytree(SAMPLE.with_name("record-1-batches"), tmp_path / "reference")
    compare(released, train(port, dtype=np.float64)).assert_ok()
    assert "the batches differ" in compare(released, train(port, seed=2)).diagnosis[0]
    assert len(open_recording(train(released, steps=1)).steps) == 1


def test_a_long_recording_keeps_few_files_open(ref):
    recording = open_recording(train(ref, steps=100))
    assert len(list(Path("/dev/fd").iterdir())) < 128
    last = recording.steps[-1].after["first.w"]
    assert np.isfinite(last.load()).all()
    train(ref, steps=100)
    with pytest.raises(InputError, match="replaced while it was being read"):
        last.load()


def test_files_of_two_recordings_do_not_mix(ref, port):
    shutil.copy(train(ref) / "weights-1.safetensors", train(port))
    with pytest.raises(InputError, match="not written by this recording"):
        compare(ref, port)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "step-1.safetensors").write_text("a checkpoint")
    with pytest.raises(InputError, match="not a recording"):
        train(tmp_path)
    assert (tmp_path / "step-1.safetensors").read_text() == "a checkpoint"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"optimizer": "adamww", "lr": 1}}, "did you mean 'adamw'"),
        ({"settings": ADAM | {"weightdecay": 1}}, "did you mean 'weight_decay'"),
        ({"settings": {"optimizer": "adam"}}, "'lr' is missing"),
        ({"settings": {"lr": 1}}, "needs 'optimizer'"),
        ({"settings": ADAM | {"betas": (0.9, 2)}}, "beta2"),
        ({"settings": ADAM | {"groups": {"frist.*": {}}}}, "did you mean"),
        ({"settings": {"clip_norm": 1, "clip_value": 1}}, "not both"),
        ({"settings": {"clipnorm": 1}}, "did you mean 'clip_norm'"),
        ({"settings": ADAM | {"lr": np.ones(3)}}, "where one number should"),
        ({"settings": {"optimizer": SGD, "lr": 1}}, "takes a name, as in 'sgd'"),
        ({"settings": {"loss_scale": np.inf}}, "loss_scale is inf"),
        ({"settings": {"precision": "bfloat"}}, "did you mean 'bfloat16'"),
        ({"settings": {"loss_scale": lambda: 1.0}}, "should take the number of steps done"),
        ({"activations": True}, "can be hooked"),
        ({"steps": 0}, "no step was recorded"),
        ({"spoil": lambda step: step.pop("grads")}, "no gradients"),
        ({"spoil": lambda step: step.pop("params")}, "pass params="),
        ({"spoil": lambda step: step.update(loss=np.ones(3))}, "one number"),
        ({"spoil": lambda step: step.update(loss=None)}, "not a number"),
        ({"spoil": lambda step: step.update(grads={"params": step["grads"]})}, "did you mean 'first.w'"),
        (
            {"spoil": lambda step: step["grads"].update(first={"w": np.ones(19)})},
            r"is \(19,\), not \(17, 19\)",
        ),
        (
            {
                "buffers": {"mean": np.ones(3)},
                "spoil": lambda step: step["grads"].update(mean=np.ones(3)),
            },
            "'mean' is a buffer",
        ),
    ],
)
def test_bad_use_is_explained(ref, options, message):
    with pytest.raises(InputError, match=message):
        train(ref, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a model"),
        ({"params": {}}, "no parameters"),
        ({"params": {"w": np.ones((0, 3))}}, "no parameters"),
        ({"model": start()}, "use params="),
    ],
)
def test_nothing_to_record_is_refused(ref, options, message):
    with pytest.raises(InputError, match=message), record(ref, **options):
        pass
