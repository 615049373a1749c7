"""The tutorial's adapter, as it stands and with the mistakes that docs/adapters.md says are noticed."""

import pytest
from harness import check_here
from manual import blocks

FRAMEWORK, ADAPTER = blocks("docs/tutorial-backend.md", "python")


def check(tmp_path, case, *edits):
    source = FRAMEWORK + ADAPTER
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "tiny.py").write_text(source, "utf-8")
    return check_here(str(tmp_path / "tiny.py"), case)


def test_it_is_short_and_passes(tmp_path):
    assert len(ADAPTER.splitlines()) < 50
    result = check(tmp_path, "linear/plain")
    assert (result.status, result.contract) == ("pass", ())


def test_it_says_what_it_lacks(tmp_path):
    result = check(tmp_path, "sgd/nesterov")
    assert result.status == "unsupported"
    assert "sgd.nesterov" in result.missing_features


LOADED, REPORTED = "to_framework(state.params)", "to_suite(self.net.params)"
MISTAKES = {
    "get_state aliases": (
        "train_step changed params['fc.weight'], which get_state returned: it aliases a live tensor",
        '".weight"): x.T.copy()',
        '".weight"): x.T',
    ),
    "set_state aliases": (
        "train_step changed params['fc.weight'], which set_state was given",
        '".kernel"): x.T.copy()',
        '".kernel"): x.T',
    ),
    "no array": ("train_step returned list as output", "output=output", "output=output.tolist()"),
    "no state": (
        "get_state returned NoneType, not a conformance.spec.State",
        f"spec.State({REPORTED}, slots=slots)",
        "None",
    ),
    "name": (
        "get_state returns param/fc.kernel, which the case does not have; call it param/fc.weight",
        REPORTED,
        "{n: x.T.copy() for n, x in self.net.params.items()}",
    ),
    "gradient's name": (
        "a gradient for model.fc.bias, which is no parameter",
        "grads=grads",
        "grads={'model.' + n: x for n, x in grads.items()}",
    ),
    "state's layout": (
        "param/fc.weight is right but for the order of its axes",
        REPORTED,
        f"{{n: x.T for n, x in {REPORTED}.items()}}",
    ),
    "gradient's layout": (
        "grad/fc.weight is right but for the order",
        "grads=grads",
        "grads={n: x.T for n, x in grads.items()}",
    ),
    "dtype": (
        "param/fc.weight is float64, should be float32",
        REPORTED,
        f"{{n: x.astype('float64') for n, x in {REPORTED}.items()}}",
    ),
    "device": ("on meta, not on cpu; use the device that build is given", 'device="cpu"', "device='meta'"),
    "weights not set": (
        "set_state does not stick: get_state then",
        LOADED,
        f"{{n: np.ones_like(x) for n, x in {LOADED}.items()}}",
    ),
    "ignored argument": ("SGD.momentum has no effect", ", case.optimizer.momentum)", ")"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_laid_at_the_adapters_door(tmp_path, mistake):
    words, *edit = MISTAKES[mistake]
    result = check(tmp_path, "linear/plain", *edit)
    assert result.status in ("fail", "error")
    assert words in result.contract[0]


def test_a_square_weight_that_is_transposed_both_ways(tmp_path):
    edits = ('".weight"): x.T', '".weight"): x', '".kernel"): x.T', '".kernel"): x')
    (problem,) = check(tmp_path, "linear/square", *edits).contract
    assert problem.startswith("the model uses fc.weight transposed")


def test_slots_that_are_read_back_but_never_reach_the_optimizer(tmp_path):
    edits = (
        *("self.sgd.velocity = to_framework", "self.kept = to_framework"),
        *("to_suite(self.sgd.velocity)", "to_suite(self.sgd.velocity or self.kept)"),
    )
    assert "never got its slots" in check(tmp_path, "linear/plain", *edits).contract[0]


def test_a_wrong_formula_is_not(tmp_path):
    result = check(tmp_path, "linear/plain", ".get(name, 0) + g", ".get(name, 0) + 0.7 * g")
    assert (result.status, result.stage, result.contract) == ("fail", "update", ())
