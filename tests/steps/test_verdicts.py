"""What plain arrays can show: each status, each stage, and what a verdict says it left out."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from by_hand import ADAM, gradients, start, train
from click.testing import CliRunner

from conformance import compare, record
from conformance.cli import main
from conformance.errors import InputError

SGD = {"optimizer": "sgd", "lr": 0.1}


def outcome(verdict):
    return verdict.status, verdict.stage


def nudged(by):
    def spoil(step):
        g = step["grads"]["first"]["w"]
        g *= 1 + by * np.random.RandomState(0).standard_normal(g.shape).astype(g.dtype)

    return spoil


def test_another_precision_agrees_and_lists_what_was_not_tested(ref, port):
    verdict = compare(train(ref, settings=ADAM), train(port, dtype=np.float64))
    verdict.assert_ok()
    assert {row.stage for row in verdict.rows} == {"setup", "forward", "gradient", "update"}
    assert any("from step 2 on" in line for line in verdict.untested)
    assert any("differences below 4e-06" in line for line in verdict.untested)


@pytest.mark.parametrize(
    ("dtype", "by", "status"),
    [
        (np.float32, 1e-6, "pass"),
        (np.float32, 1e-2, "inconclusive"),
        (np.float32, 0.5, "fail"),
        (np.float64, 1e-13, "pass"),
        (np.float64, 1e-7, "inconclusive"),
        (np.float64, 1e-5, "fail"),
    ],
)
def test_the_verdict_is_as_strong_as_the_records(ref, port, dtype, by, status):
    verdict = compare(train(ref, dtype=dtype, steps=1), train(port, dtype=dtype, steps=1, spoil=nudged(by)))
    assert outcome(verdict) == (status, None if status == "pass" else "gradient")
    assert bool(verdict.advice) == (status == "inconclusive")


def test_what_only_a_spread_could_settle_is_inconclusive_with_the_line_to_add(ref, port):
    train(port, steps=1, spoil=nudged(5e-5))
    verdict = compare(train(ref, steps=1), port)
    assert verdict.status == "inconclusive"
    assert "record the reference again with `run.float64(train_step, ...)`" in verdict.advice[0]
    train(ref / "float64", dtype=np.float64, steps=1)
    verdict = compare(ref, port)
    assert (verdict.strength, verdict.status) == ("float64 reference", "inconclusive")


def test_a_kink_in_the_reference_loosens_nothing(ref, port):
    train(ref, steps=1, spoil=nudged(1e-2))
    train(ref / "float64", dtype=np.float64, steps=1)
    assert compare(ref, train(port, steps=1)).ok
    assert compare(ref, train(port, steps=1, spoil=nudged(-1e-2))).status == "inconclusive"


@pytest.mark.parametrize(("by", "status"), [(1e-6, "pass"), (1e-2, "inconclusive"), (0.3, "fail")])
def test_float64_runs_that_agree_do_not_excuse_the_real_run(ref, port, by, status):
    train(train(ref, steps=1) / "float64", dtype=np.float64, steps=1)
    train(train(port, steps=1, spoil=nudged(by)) / "float64", dtype=np.float64, steps=1)
    assert compare(ref, port).status == status


def test_a_float64_run_from_other_weights_is_refused(ref, port):
    other = start(np.float64)
    other["first"]["w"] *= 2
    train(train(ref) / "float64", params=other, dtype=np.float64)
    with pytest.raises(InputError, match="does not start as in"):
        compare(ref, train(port))


def test_a_hidden_cast_is_noticed(ref, port):
    train(port, dtype=np.float64, spoil=lambda step: step.update(loss=np.float32(step["loss"])))
    verdict = compare(train(ref, dtype=np.float64), port)
    assert (verdict.status, verdict.strength) == ("pass", "plain")
    assert "a cast hides" in verdict.notes[0]


def test_a_slight_factor_on_every_gradient_is_no_kink(ref, port):
    def spoil(step):
        step["grads"] = {name: {"w": g["w"] * 1.02} for name, g in step["grads"].items()}

    verdict = compare(train(ref), train(port, spoil=spoil))
    assert outcome(verdict) == ("fail", "gradient")
    assert verdict.diagnosis == ("every gradient is 1.02 times the reference's",)


@pytest.mark.parametrize(
    ("spoil", "stage"),
    [
        (lambda step: step.update(loss=np.nan), "forward"),
        (lambda step: step["grads"].pop("first"), "gradient"),
        (lambda step: step["grads"]["first"]["w"].put(5, np.nan), "gradient"),
        (lambda step: step["params"]["first"]["w"].put(5, np.inf), "update"),
        (lambda step: step.update(params=start()), "update"),
    ],
)
def test_what_is_missing_or_no_number_fails(ref, port, spoil, stage):
    verdict = compare(train(ref, steps=1, settings=ADAM), train(port, steps=1, spoil=spoil))
    assert outcome(verdict) == ("fail", stage)
    assert json.loads(verdict.to_json())["stage"] == stage


@pytest.mark.parametrize(
    "spoil",
    [
        lambda step: step.update(loss=np.nan),
        lambda step: step["grads"]["first"]["w"].fill(np.nan),
        lambda step: step["params"]["first"]["w"].fill(np.nan),
    ],
)
def test_nan_against_nan_is_no_pass(ref, port, spoil):
    assert (
        compare(train(ref, steps=1, spoil=spoil), train(port, steps=1, spoil=spoil)).status == "inconclusive"
    )


def reported(folder, w, grad, buffers=(None, None)):
    with record(folder, params={"w": w}, buffers=buffers[0]) as run:
        run.step(loss=1.0, grads={"w": grad}, params={"w": 2 * w}, buffers=buffers[1])
    return folder


def test_gradients_that_are_all_zero_are_no_evidence(ref, port):
    step = np.ones(3), np.zeros(3)
    assert outcome(compare(reported(ref, *step), reported(port, *step))) == ("inconclusive", "gradient")


def test_a_map_that_ignores_everything_is_refused_and_an_idle_rule_is_noted(ref, port, tmp_path):
    (path := tmp_path / "map.toml").write_text("ignore = ['*']")
    with pytest.raises(InputError, match="ignores every parameter"):
        compare(train(ref), train(port), map=path)
    path.write_text("[[tensor]]\nsource = 'frist.w'")
    (note,) = compare(ref, port, map=path).notes
    assert note == "the map's rule for 'frist.w' matches nothing; did you mean 'first.w'?"


def test_imaginary_parts_count(ref, port):
    w = np.arange(5) * (1 + 2j)
    assert compare(reported(ref, w, w), reported(port, w, w)).ok
    assert outcome(compare(ref, reported(port, w, w.conj()))) == ("fail", "gradient")


def test_a_mask_may_hold_infinities_and_a_statistic_may_not_become_one(ref, port):
    w, mask, zeros = np.ones(3), {"b": np.array([0, -np.inf])}, {"b": np.zeros(2)}
    assert compare(reported(ref, w, w, (mask, mask)), reported(port, w, w, (mask, mask))).ok
    assert compare(ref, reported(port, w, w)).ok  # the port computes its mask
    assert not compare(ref, reported(port, w, w, (mask, zeros))).ok
    assert not compare(reported(ref, w, w, (zeros, mask)), reported(port, w, w, (zeros, mask))).ok


@pytest.mark.parametrize("large", [np.float32([0, -1e9]), np.array(375_000)], ids=["mask", "counter"])
def test_a_large_buffer_hides_no_statistic(ref, port, large):
    w, moves = np.ones(3, np.float32), int(large.dtype.kind == "i")
    for folder, mean in {ref: [1, 2, 3], port: [3, 1, 1]}.items():
        buffers = {"mean": w, "large": large}, {"mean": np.float32(mean), "large": large + moves}
        reported(folder, w, w, buffers)
    assert outcome(compare(ref, port)) == ("fail", "buffers")


def two_steps(folder, dtype, *, loss=1.0, mean=1.0, lr=0.1, **options):
    """In two precisions the weights part after the first step. `loss` and `mean` are the second's."""
    w = g = np.linspace(1, 2, 9, dtype=np.float32).astype(dtype)
    buffers = [{"mean": np.array([x]), "mask": np.array([0, -np.inf])} for x in (0.0, 0.5, mean)]
    with record(folder, params={"w": w}, buffers=buffers[0], **options) as run:
        for value, after in zip((1.0, loss), buffers[1:], strict=True):
            w = w - lr * g
            run.step(loss=value, grads={"w": g}, params={"w": w}, buffers=after)
    return folder


@pytest.mark.parametrize(("broken", "stage"), [({"loss": np.nan}, "forward"), ({"mean": np.inf}, "buffers")])
def test_a_number_is_due_after_the_weights_have_parted(ref, port, broken, stage):
    assert compare(two_steps(ref, np.float32, settings=SGD), two_steps(port, np.float64)).ok
    assert outcome(compare(ref, two_steps(port, np.float64, **broken))) == ("fail", stage)
    verdict = compare(two_steps(ref, np.float32, settings=SGD, **broken), port)
    assert outcome(verdict) == ("inconclusive", stage)
    assert "values are finite" in verdict.advice[0]
    two_steps(ref, np.float32, settings=SGD)
    assert outcome(compare(ref, two_steps(port, np.float64, lr=9, **broken))) == ("fail", "update")


def test_a_buffer_that_takes_another_shape_after_the_weights_have_parted_fails(ref, port):
    verdict = compare(two_steps(ref, np.float32, settings=SGD), two_steps(port, np.float64, mean=[1.0, 1.0]))
    assert outcome(verdict) == ("fail", "buffers")
    assert "has shape (1, 2), not (1,)" in verdict.summary()


def test_weights_that_stand_still_on_both_sides_show_no_update(ref, port):
    def verdict(**options):
        return compare(two_steps(ref, np.float32, lr=0, **options), two_steps(port, np.float32, lr=0))

    assert outcome(verdict(settings=SGD)) == ("inconclusive", "update")
    assert "in the reference itself" in verdict(settings=SGD).summary()
    assert outcome(verdict(settings=SGD | {"lr": 0})) == outcome(verdict()) == ("inconclusive", "update")
    assert "the update, as no parameter moved" in verdict().untested


def test_weights_that_are_nan_throughout_are_no_pass(ref, port):
    step = np.full(3, np.nan), np.ones(3)
    assert outcome(compare(reported(ref, *step), reported(port, *step))) == ("inconclusive", "update")


def test_a_gradient_that_is_too_small_to_judge_is_listed(ref, port):
    params = {name: np.float32([1, 2]) + index for index, name in enumerate("abc")}
    for folder, scale in {ref: 1e-6, port: 0}.items():
        with record(folder, params=params) as run:
            run.step(loss=1.0, grads=params | {"c": params["c"] * scale}, params=params)
    assert "gradients too small to tell from rounding: c" in compare(ref, port).untested


def test_sides_that_drew_their_own_weights_are_told_so(ref, port):
    with record(port, params={"x": np.arange(3.0)}) as run:
        run.step(loss=1.0, grads={"x": np.ones(3)}, params={"x": np.ones(3)})
    assert "start both from the reference's" in compare(train(ref), port).advice[0]


def test_a_shape_that_would_broadcast_fails_the_setup(ref, port, tmp_path):
    (path := tmp_path / "map.toml").write_text("[[tensor]]\nsource = 'w'")
    row, matrix = np.ones((1, 3)), np.ones((4, 3))
    reported(ref, row, row), reported(port, matrix, matrix)
    assert outcome(compare(ref, port, map=path)) == ("fail", "setup")
    assert outcome(compare(ref, port)) == ("inconclusive", "setup")


def test_other_batches_are_named(ref, port):
    verdict = compare(train(ref), train(port, seed=2))
    assert outcome(verdict) == ("fail", "setup")
    assert "the batches differ at step 1" in verdict.diagnosis[0]


def test_other_starting_weights_fail_the_setup(ref, port):
    params = start()
    params["second"]["w"][3, 1] += 1
    verdict = compare(train(ref), train(port, params=params))
    assert outcome(verdict) == ("fail", "setup")
    assert [row.tensor for row in verdict.rows if not row.ok] == ["second.w"]


def test_unknown_settings_leave_the_update_open_unless_the_bits_are_equal(ref, port):
    assert compare(train(ref), train(port)).ok
    verdict = compare(ref, train(port, lr=0.02))
    assert outcome(verdict) == ("inconclusive", "update")
    assert "settings=" in verdict.advice[0]


@pytest.mark.parametrize("shape", [(19,), (1, 19), (2, 2), (0,)])
def test_starting_slots_of_another_shape_are_not_broadcast(ref, port, shape):
    train(ref, settings=ADAM, opt_state={"count": np.array(5), "mu": {"first": {"w": np.ones(shape)}}})
    assert outcome(compare(ref, train(port, dtype=np.float64))) == ("inconclusive", "update")


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("wrong", [{"lr": 0.02}, {"clip_norm": 0.01}, {"clip_value": 1e-3}])
def test_stated_settings_are_checked_where_the_bits_are_equal(ref, port, side, wrong):
    folders = [train(x, settings=ADAM | (wrong if i == side else {})) for i, x in enumerate((ref, port))]
    verdict = compare(*folders)
    assert outcome(verdict) == ("inconclusive", "update")
    assert f"in the {('reference', 'candidate')[side]} itself" in verdict.summary()


@pytest.mark.parametrize("clip", ["clip_norm", "clip_value"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_clip_that_never_binds_is_listed(ref, port, clip, dtype):
    verdict = compare(train(ref, settings=ADAM | {clip: 1e3}), train(port, dtype=dtype))
    assert verdict.ok
    assert "clipping, as the gradients stayed below the limit" in verdict.untested


@pytest.mark.parametrize("steps", [1, 3])
def test_steps_that_only_one_side_took_are_no_pass(ref, port, steps):
    verdict = compare(train(ref), train(port, steps=steps))
    assert outcome(verdict) == ("inconclusive", "update")
    assert f"the reference has 2, and the candidate {steps}" in verdict.summary()


def descend(folder, dtype, spoil=lambda number, w: w, steps=5):
    """SGD on what `spoil` makes of the first layer's gradient."""
    params, random = start(dtype), np.random.RandomState(1)
    with record(folder, params=params, settings=SGD) as run:
        for number in range(1, steps + 1):
            loss, grads = gradients(params, *(random.standard_normal((8, n)).astype("f") for n in (17, 3)))
            grads["first"]["w"] = spoil(number, grads["first"]["w"])
            params = {name: {"w": x["w"] - 0.1 * grads[name]["w"]} for name, x in params.items()}
            run.step(loss=loss, grads=grads, params=params)
    return folder


def jolted(by):
    return lambda g: g * (1 + by * np.random.RandomState(0).standard_normal(g.shape))


@pytest.mark.parametrize(
    ("spoils", "status"),
    [
        ({3: np.zeros_like}, "fail"),
        ({4: np.negative}, "fail"),
        ({5: np.flipud}, "fail"),
        ({2: lambda g: 1.02 * g}, "fail"),
        ({5: jolted(0.09)}, "inconclusive"),
        ({2: jolted(0.3)}, "fail"),
        ({2: jolted(0.01), 3: jolted(0.3)}, "pass"),  # a kink, and what follows from one
        ({2: jolted(0.01), 3: np.negative}, "fail"),
    ],
)
def test_a_later_gradient_may_be_off_as_by_a_kink_and_no_more(ref, port, spoils, status):
    descend(port, np.float64, lambda number, g: spoils.get(number, np.copy)(g))
    verdict = compare(descend(ref, np.float32), port)
    assert outcome(verdict) == (status, None if status == "pass" else "gradient")


def test_a_run_that_converges_is_not_held_to_gradients_that_are_all_rounding(ref, port):
    for folder, dtype in {ref: np.float32, port: np.float64}.items():
        w, target = np.linspace(1, 2, 20, dtype="f").astype(dtype), np.sqrt(np.arange(20)).astype(dtype)
        with record(folder, params={"w": w}, settings={"optimizer": "sgd", "lr": 0.7}) as run:
            for _ in range(20):
                g = w - target
                w = w - dtype(0.7) * g
                run.step(loss=g @ g / 2, grads={"w": g}, params={"w": w})
    verdict = compare(ref, port)
    verdict.assert_ok()
    assert any(line.startswith("the loss and gradients from step") for line in verdict.untested)


def test_a_wrong_rate_is_fitted(ref, port):
    verdict = compare(train(ref, settings=ADAM), train(port, lr=0.01001))
    assert verdict.diagnosis == ("Adam.lr is 0.01001 instead of 0.01",)


def test_a_setting_is_fitted_in_float64_under_a_float32_schedule(ref, port):
    def run(folder, decay, rounded):
        w, g = np.linspace(1, 2, 17), np.full(17, 1e-18)  # as a key's bias has
        settings = {"optimizer": "sgd", "lr": lambda done: 1e-4 * (1 + 2 * done)}
        with record(folder, params={"w": w}, settings=settings) as run:
            for done in range(2):
                w = w - float(rounded(settings["lr"](done))) * (g + decay * w)
                run.step(loss=1.0, grads={"w": g}, params={"w": w})
        return folder

    verdict = compare(run(ref, 0, float), run(port, 0.1, np.float32))
    assert verdict.diagnosis == ("SGD.weight_decay is 0.1 instead of 0",)


def test_a_fault_of_the_catalogue_is_named(ref, port):
    (cause,) = compare(train(ref, settings=ADAM), train(port, inner_eps=1e-8)).diagnosis
    assert cause.startswith("adam-eps-inside-root")


def test_settings_that_the_reference_does_not_follow_convict_nobody(ref, port):
    verdict = compare(train(ref, settings=ADAM, lr=0.03), train(port))
    assert outcome(verdict) == ("inconclusive", "update")
    assert verdict.diagnosis == ("in the reference itself, Adam.lr is 0.03 instead of 0.01",)


def sgd_step(folder, size, spoil=lambda new: None):
    random = np.random.RandomState(0)
    w, g = (
        np.resize(random.standard_normal(100_003).astype(np.float32), (size // 500, 500)) for _ in range(2)
    )
    with record(folder, params={"w": w}, settings={"optimizer": "sgd", "lr": 0.1}) as run:
        new = w - np.float32(0.1) * g
        spoil(new)
        run.step(loss=1.0, grads={"w": g}, params={"w": new})
    return folder


def test_one_element_among_millions_is_found_in_little_memory(ref, port):
    def spoil(new):
        new[12_345, 67] += 2e-5

    sgd_step(ref, 8_000_000), sgd_step(port, 8_000_000, spoil)
    tracemalloc.start()
    verdict = compare(ref, port)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [row.message[:15] for row in verdict.rows if not row.ok] == ["at [12345, 67]:"]
    assert peak < 16e6  # half of one tensor


@pytest.mark.parametrize(
    ("options", "code"), [({}, 0), ({"lr": 0.02}, 1), ({"spoil": nudged(1e-2), "steps": 1}, 3)]
)
def test_the_command(ref, port, options, code):
    train(ref, settings=ADAM), train(port, **options)
    result = CliRunner().invoke(main, ["compare", str(ref), str(port), "--json"])
    assert result.exit_code == code
    assert {"status", "stage", "diagnosis", "untested"} <= json.loads(result.stdout).keys()


def test_the_command_needs_no_framework_and_explains_bad_input(ref, port):
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'jax', 'flax', 'optax', 'megengine']))"
    command = [sys.executable, "-c", f"{blocked}; from conformance.cli import main; main()", "compare"]
    done = subprocess.run([*command, train(ref, settings=ADAM), train(port, lr=0.02)], capture_output=True)
    assert done.stdout.startswith(b"FAIL  compare (plain): stage update")
    result = CliRunner().invoke(main, ["compare", str(ref), str(ref)])
    assert (result.exit_code, "one folder" in result.output) == (2, True)
