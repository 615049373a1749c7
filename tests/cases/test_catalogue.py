import msgspec
import pytest
from harness import judged

from conformance import spec
from conformance.cases import catalogue
from conformance.errors import InputError
from conformance.faults.fault import rewrite, setting
from conformance.oracle.arithmetic import Arithmetic
from conformance.oracle.step import simulate
from conformance.runner.case_files import load_cases
from conformance.spec.base import kind, parts
from conformance.spec.inputs import generate

ARGUMENTS = [
    (optimizer, field) for optimizer in spec.Optimizer.__args__ for field in optimizer.__struct_fields__
]


def test_the_catalogue_uses_every_layer_loss_and_optimizer():
    used = {type(part) for case in catalogue().values() for part in parts(case)}
    assert used >= {*spec.Layer.__args__, *spec.Loss.__args__, *spec.Optimizer.__args__}


def test_there_are_at_least_120_optimizer_configurations():
    assert len({case.optimizer for case in catalogue().values()}) >= 120


def nudged(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return tuple(map(nudged, value))
    return value + 1 if isinstance(value, int) else value * 0.9


@pytest.mark.parametrize(
    ("optimizer", "field"),
    # These two change the bound and the slots' shape, not the formula.
    [pair for pair in ARGUMENTS if pair[1] not in ("bf16_inside", "column_shards")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_some_case_notices_when_an_argument_is_a_little_off(optimizer, field):
    def notices(case):
        try:
            off = rewrite(case, setting(optimizer, **{field: lambda o: nudged(getattr(o, field))}))
        except InputError:
            return False
        if off == case or off.slots().keys() != case.slots().keys():
            return False
        inputs = generate(case)
        failures = judged(case, inputs, simulate(off, inputs, Arithmetic(dtype="float32"))).failures
        return any(failure.stage == "update" for failure in failures)

    def is_default(case):
        default = next(f.default for f in msgspec.structs.fields(optimizer) if f.name == field)
        return getattr(case.optimizer, field) == default

    cases = [
        case
        for case in catalogue().values()
        if type(case.optimizer) is optimizer and case.precision == "float32"
    ]
    assert any(map(notices, sorted(cases, key=is_default)))


def test_every_sgd_and_adam_configuration_also_runs_under_the_loss_scaler():
    families = [case for case in catalogue().values() if case.name.split("/")[0] in ("sgd", "adam", "adamw")]
    scaled = {case.optimizer for case in catalogue().values() if case.scaler}
    assert {kind(case.optimizer) for case in families} == {"sgd", "adam", "adamw"}
    assert {case.optimizer for case in families} <= scaled


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("adamw/mlp", ["adamw/mlp"]),
        ("MnistNet", ["model/mnistnet"]),
        ("kink and not relu", ["kink/max-pool"]),
        ("(lstm or gru) and not inside", ["recurrent/lstm", "recurrent/gru"]),
        ("resnet or gpt and recipe", ["model/resnet", "model/gpt-recipe"]),
    ],
)
def test_selection(expression, names):
    assert [case.name for case in load_cases().select(expression)] == names


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("adamw/mpl", "did you mean 'adamw/mlp'"),
        ("lstm and gru", "matches no case"),
        ("(lstm", "cannot read"),
        ("lstm gru", "cannot read"),
        ("", "cannot read"),
    ],
)
def test_a_selection_that_is_empty_or_malformed_says_why(expression, cause):
    with pytest.raises(InputError, match=cause):
        load_cases().select(expression)
