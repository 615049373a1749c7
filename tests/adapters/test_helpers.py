"""conformance.adapters.helpers, alone and under the adapter that docs/adapters.md shows."""

from types import SimpleNamespace

import numpy as np
import pytest
from harness import check_here, conformance
from manual import blocks

from conformance import spec
from conformance.adapter import InputError, Unsupported
from conformance.adapters import helpers
from conformance.cases import catalogue
from conformance.spec.inputs import generate
from conformance.spec.needs import unmet

CASES = catalogue()


def adam(params, rate=1.0, b1=0.5, eps=0.5, fused=False):
    return params, rate, b1, eps, fused


def test_an_entry_gets_the_fields_that_it_names_and_keeps_its_other_defaults():
    table = {spec.Adam: helpers.renamed(adam, rate="lr", b1="beta1")}
    assert helpers.translate(spec.Adam(lr=0.1, beta1=0.7), table, "w") == ("w", 0.1, 0.7, 1e-8, False)
    with pytest.raises(Unsupported, match="does not translate AdamW"):
        helpers.translate(spec.AdamW(lr=0.1), table, "w")


def test_none_leaves_a_default_alone():
    for entry, expected in [
        (lambda ignore_index=-1: ignore_index, -1),
        (lambda ignore_index: ignore_index, None),
    ]:
        assert helpers.translate(spec.CrossEntropy(), {spec.CrossEntropy: entry}) == expected


def test_a_table_supports_only_the_fields_that_it_takes():
    table = {spec.Conv: lambda kernel, padding: 0, spec.MSE: lambda: 0, spec.SGD: lambda lr, momentum: 0}
    supports = helpers.features_of(table)
    assert unmet(CASES["conv/padded"], supports) == ()
    assert unmet(CASES["conv/same-strided"], supports) == ("conv.stride",)
    assert unmet(CASES["linear/plain"], supports) == ("linear",)


def test_a_misspelt_name_is_refused():
    with pytest.raises(InputError, match="parameter of adam 'rat'; did you mean 'rate'"):
        helpers.renamed(adam, rat="lr")
    with pytest.raises(InputError, match="field of Adam 'epss'; did you mean 'eps'"):
        helpers.features_of({spec.Adam: helpers.renamed(adam, eps="epss")})
    with pytest.raises(InputError, match=r"rate is no field of Adam.*renamed"):
        helpers.translate(spec.Adam(lr=0.1), {spec.Adam: lambda params, rate: 0}, "w")


def test_only_the_named_refusal_is_unsupported():
    @helpers.refusals("no fused")
    def build(message):
        raise RuntimeError(message)

    with pytest.raises(Unsupported, match="refuses: there is no fused Muon"):
        build("there is no fused Muon")
    with pytest.raises(RuntimeError, match="out of memory"):
        build("out of memory")


class Dense:
    def __init__(self, name):
        self.name, self.kernel, self.bias = name, object(), object()

    def __call__(self, x):
        return f"{self.name}({x})"


def test_a_network_wires_and_names_its_layers():
    model = (
        spec.Linear("a", 2, 2),
        spec.Unused(spec.Linear("idle", 2, 2, bias=False)),
        spec.Residual((spec.Linear("b", 2, 2, tied_to="a"), spec.LeakyReLU(0.5))),
    )
    table = {spec.Linear: Dense, spec.LeakyReLU: lambda x, slope: f"leaky({x}, {slope}) + "}
    net = helpers.Network(model, table, {"weight": "kernel"})
    assert net("x") == "leaky(b(a(x)), 0.5) + a(x)"
    assert net.tensors.keys() == spec.param_shapes(model).keys()
    assert net.tensors["a.weight"] is net.modules["a"].kernel is net.modules["b"].kernel
    with pytest.raises(InputError, match=r"Dense.*say in `attributes` where it keeps weight"):
        helpers.Network(model, table)


def test_a_network_branches_and_makes_a_shared_layer_once():
    made, first = [], spec.Linear("a", 2, 2)
    model = (first, spec.Branches(((spec.Shared((first,)),), (), (spec.Linear("b", 2, 2),)), spec.Concat(1)))
    table = {
        spec.Linear: lambda name: made.append(name) or Dense(name),
        spec.Concat: lambda parts, axis: f"concat{axis}({', '.join(parts)})",
    }
    assert helpers.Network(model, table, {"weight": "kernel"})("x") == "concat1(a(a(x)), a(x), b(a(x)))"
    assert made == ["a", "b"]
    with pytest.raises(Unsupported, match="two of these have the same"):
        helpers.Network((first, spec.Dropout("a", 0.5)), table)


def test_a_table_supports_branches_only_with_the_joins_that_it_has():
    table = {spec.Linear: Dense, spec.Tanh: abs, spec.MSE: abs, spec.SGD: lambda lr, momentum: 0}
    assert unmet(CASES["graph/add"], helpers.features_of(table)) == ("add", "branches")
    supports = helpers.features_of(table, {spec.Add: sum})
    assert [unmet(CASES[f"graph/{join}"], supports) for join in ("add", "gate")] == [(), ("multiply",)]


def test_a_module_need_not_count_its_batches():
    module = SimpleNamespace(weight=1, bias=2, running_mean=3, running_var=4)
    net = helpers.Network((spec.BatchNorm("bn", 2),), {spec.BatchNorm: lambda: module})
    assert net.tensors == {"bn.weight": 1, "bn.bias": 2, "bn.running_mean": 3, "bn.running_var": 4}


class Flat(helpers.StateByName):
    """Keeps its slots flat, and at seven times the spec's values."""

    def __init__(self, case):
        super().__init__(case)
        self.held = {}

    def unit(self, optimizer, slot):
        return 7

    def write(self, name, slot, value):
        self.held[name, slot] = value.ravel() if slot else value

    def read(self, name, slot):
        return self.held.get((name, slot))


@pytest.mark.parametrize("name", ["resume/buffers", "resume/schedule", "scaler/adam/mlp"])
def test_a_state_comes_back_to_the_bit_and_shares_no_memory(name):
    state, trainer = generate(CASES[name]).state, Flat(CASES[name])
    trainer.set_state(state)
    found = trainer.get_state()
    for value in trainer.held.values():
        value[...] = 99
    np.testing.assert_equal(vars(found), vars(state))
    np.testing.assert_equal(vars(state), vars(generate(CASES[name]).state))


def test_a_unit_hides_no_change():
    state, trainer = generate(case := CASES["sgd/momentum"]).state, Flat(case)
    trainer.set_state(state)
    given, held = state.slots["fc1.bias"]["momentum_buffer"], trainer.held["fc1.bias", "momentum_buffer"]
    np.testing.assert_allclose(held, 7 * given, rtol=1e-6)
    held *= 2
    np.testing.assert_allclose(trainer.get_state().slots["fc1.bias"]["momentum_buffer"], 2 * given, rtol=1e-6)


def test_an_injection_comes_with_its_micro_batch_unless_it_follows_the_unscaling():
    micro = spec.MicroBatch({}, 0.5)
    for late in (False, True):
        injection = spec.Injection(1, "fc.weight", micro_batch=1, after_unscaling=late)
        due = [each for _, each in helpers.with_injections(spec.Batch((micro, micro), injection))]
        assert due == [None, None if late else injection]


def test_groups_hold_each_trainable_parameter_once():
    case = CASES["params/groups-sgd"]
    groups = helpers.groups(case)
    assert len(groups) > 1
    assert sorted((name, o) for o, names in groups.items() for name in names) == [
        (name, case.optimizer_for(name)) for name in sorted(case.trainable())
    ]


@pytest.mark.parametrize(
    ("case", "status"),
    [
        ("sgd/dampening-fresh", "pass"),
        ("accumulate/uneven-sgd", "pass"),
        ("loss/smoothed-ignored", "pass"),
        ("loss/class-weights", "unsupported"),
        ("graph/concat", "pass"),
        ("graph/multiply", "unsupported"),
    ],
)
def test_the_adapter_in_the_guide(case, status, tmp_path, torch):
    (file := tmp_path / "small.py").write_text(blocks("docs/adapters.md", "python")[0], "utf-8")
    assert check_here(str(file), case).status == status


def test_the_trainer_that_new_adapter_writes(tmp_path, monkeypatch):
    assert conformance("new-adapter", "helped", cwd=tmp_path).returncode == 0
    monkeypatch.syspath_prepend(tmp_path / "conformance-helped")
    (file := tmp_path / "helped.py").write_text("from conformance_helped import ADAPTER", "utf-8")
    assert check_here(str(file), "linear/plain").status == "pass"
