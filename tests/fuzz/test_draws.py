"""What the fuzzer draws, and what it drops."""

from collections import Counter
from contextlib import suppress
from functools import cache

import pytest

from conformance import spec
from conformance.curation.fuzz.choices import Steering, by_path, replaying
from conformance.curation.fuzz.conditioning import why_unfit
from conformance.curation.fuzz.draws import Draw
from conformance.curation.fuzz.shrinking import shrink
from conformance.errors import InputError
from conformance.spec.base import kind, possible_features
from conformance.spec.inputs import generate
from conformance.spec.needs import needs


def drawn(seed, count, takes=lambda case: True):
    steering, found = Steering(seed), []
    while len(found) < count:
        pick, is_taken = steering.picker(), False
        with suppress(InputError):
            found.append(Draw.of(pick, f"drawn/{len(found)}"))
            is_taken = takes(found[-1].case)
        steering.learn(pick.made, judged=is_taken)
    return found


@cache
def many():
    return drawn("many", 600)


def test_every_kind_of_part_is_drawn():
    seen = {label for each in many() for label in spec.features(each.case)}
    assert {label for label in possible_features() if "." not in label} <= seen


def test_sizes_crowd_round_the_boundaries_of_kernels():
    lengths = Counter(length for each in many() for length in each.case.data.shape)
    assert all(lengths[n] for n in (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129))


def test_a_seed_decides_the_draws():
    assert [x.case for x in drawn("many", 20)] == [x.case for x in many()[:20]]
    assert [x.case for x in drawn("other", 20)] != [x.case for x in many()[:20]]


def test_the_choices_that_are_not_the_simplest_give_the_case_again():
    for each in many()[:100]:
        assert Draw.of(replaying(by_path(each.choices)), each.case.name).case == each.case


def test_steering_evens_out_what_is_drawn():
    steering = Steering("even")
    counts = Counter(steering.picker()("topic", *range(50)) for _ in range(5000))
    assert max(counts.values()) - min(counts.values()) < 40  # chance alone gives about 45


def test_steering_learns_what_a_backend_refuses():
    def takes(case):
        return case.precision == "float32" and kind(case.optimizer) == "sgd" and case.layout == "contiguous"

    assert sum(takes(each.case) for each in many()) < 0.15 * len(many())
    assert sum(takes(each.case) for each in drawn("picky", 400, takes)[-100:]) > 70


def smallest(fails):
    first = max((x for x in many() if fails(x.case)), key=lambda x: x.complexity)
    *_, last = shrink(first, fails)
    return last.case


def test_shrinking_leaves_only_what_the_failure_needs():
    case = smallest(lambda case: {"avgpool.ceil_mode", "clipnorm"} <= needs(case))
    assert needs(case) == {"avgpool", "avgpool.ceil_mode", "clipnorm", "linear", "mse", "sgd"}
    assert (case.data.shape, case.steps) == ((1, 1, 1), 1)


def test_shrinking_finds_the_least_size_of_a_class():
    def fails(case):
        return any(isinstance(x, spec.Linear) and x.outputs > 8 and x.outputs % 8 == 1 for x in case.model)

    (layer,) = smallest(fails).model
    assert (layer.inputs, layer.outputs) == (1, 9)


def test_shrinking_drops_the_axes_that_do_not_matter():
    assert smallest(lambda case: case.data.shape[-1] > 16).data.shape == (1, 17)


def case_of(*model, shape=(4, 3), scale=1.0, **more):
    more = {"loss": spec.MSE(), "optimizer": spec.SGD(lr=0.1)} | more
    return spec.Case(name="it", model=model, data=spec.Data(shape, scale=scale), **more)


LINEAR = spec.Linear("fc", 3, 2)
FLAT = spec.Scale(0.0), LINEAR, spec.BatchNorm("bn", 2, eps=1e-30)  # it normalises nothing but rounding


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (case_of(LINEAR, precision="fp16"), ""),
        (case_of(LINEAR, scaler=spec.LossScaler(), injections=(spec.Injection(1, "fc.bias"),)), ""),
        (case_of(LINEAR, precision="fp16", scale=1e4), "overflows"),
        (case_of(LINEAR, precision="fp16-autocast", scaler=spec.LossScaler(1e6)), "overflows"),
        (
            case_of(LINEAR, precision="fp16", scale=1e-4, optimizer=spec.Adam(lr=0.1), start=spec.Start(0)),
            "not finite",
        ),
        (
            case_of(
                LINEAR, precision="fp16", scale=10.0, optimizer=spec.Adafactor(lr=0.1), start=spec.Start(0)
            ),
            "overflows",
        ),
        (case_of(*FLAT, steps=1), "drowns"),
        (case_of(LINEAR, spec.LayerNorm("norm", 2), precision="bf16-autocast"), ""),
        (case_of(LINEAR, spec.Scale(0.0), spec.LayerNorm("norm", 2), precision="bf16-autocast"), "autocast"),
    ],
)
def test_the_oracle_alone_says_what_cannot_be_judged(case, reason):
    found = why_unfit(case, generate(case))
    assert reason in found
    assert bool(found) == bool(reason)


@pytest.mark.full
def test_at_most_one_draw_in_twenty_is_dropped():
    assert sum(bool(why_unfit(x.case, generate(x.case))) for x in many()) <= len(many()) / 20
