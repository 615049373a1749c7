"""The folder: no part is taken for the whole, and bad input gets one line."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from by_hand import ADAM, start, train

from conformance import compare, record
from conformance.errors import InputError

SAMPLE = Path(__file__).parent / "samples" / "record-1"


def test_the_sample_of_format_1_opens(tmp_path):
    reference = shutil.copytree(SAMPLE, tmp_path / "reference")
    verdict = compare(reference, shutil.copytree(SAMPLE, tmp_path / "candidate"))
    assert (verdict.status, verdict.strength) == ("pass", "float64 pair")
    assert {row.stage for row in verdict.rows} == {"setup", "forward", "gradient", "buffers", "update"}


def test_a_newer_format_is_refused(ref, port):
    manifest = train(port) / "record.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2, "steps": "new"}))
    with pytest.raises(InputError, match="format 2, and this version reads 1"):
        compare(train(ref), port)


def test_a_loop_that_breaks_leaves_no_recording_not_even_the_old_one(ref, port):
    steps = iter([None])
    with pytest.raises(RuntimeError):
        train(train(port), spoil=lambda _: next(steps, 0) is None or _raise())
    with pytest.raises(InputError, match="did not finish"):
        compare(train(ref), port)


def _raise():
    raise RuntimeError


def test_recording_again_removes_the_old_steps_and_float64_run(ref, port):
    train(train(ref, steps=3) / "float64", dtype=np.float64)
    assert compare(train(ref, steps=1), train(port, steps=1)).strength == "plain"
    assert not (ref / "step-2.safetensors").exists()


def test_files_of_two_recordings_do_not_mix(ref, port):
    shutil.copy(train(ref) / "weights-1.safetensors", train(port))
    with pytest.raises(InputError, match="not written by this recording"):
        compare(ref, port)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "step-1.safetensors").write_text("a checkpoint")
    with pytest.raises(InputError, match="not a recording"):
        train(tmp_path)
    assert (tmp_path / "step-1.safetensors").read_text() == "a checkpoint"


def test_mutated_files_give_a_verdict_or_a_clean_error(tmp_path):
    whole, damaged = (shutil.copytree(SAMPLE, tmp_path / name) for name in ("whole", "damaged"))
    files, chance, refused = sorted(path for path in damaged.rglob("*.*")), random.Random(0), 0
    for trial in range(150):
        path = chance.choice(files) if trial % 2 else damaged / "record.json"
        data = path.read_bytes()
        at = chance.randrange(len(data))
        path.write_bytes(
            data[:at] + (b"" if trial % 7 == 0 else bytes([chance.choice(b"019az\xff")]) + data[at + 1 :])
        )
        try:
            assert compare(*chance.sample([whole, damaged], 2)).summary()
        except InputError as error:
            refused += "\n" not in str(error)
        path.write_bytes(data)
    assert refused > 50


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
    ],
)
def test_bad_use_is_explained(ref, options, message):
    with pytest.raises(InputError, match=message):
        train(ref, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "either a model"), ({"params": {}}, "no parameters"), ({"model": start()}, "use params=")],
)
def test_nothing_to_record_is_refused(ref, options, message):
    with pytest.raises(InputError, match=message), record(ref, **options):
        pass
