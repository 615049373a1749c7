"""The adapter of the guide, as it stands and with the mistakes that an author makes."""

import pytest
from harness import check_here
from manual import blocks

(GUIDE,) = blocks("docs/adapters.md", "python")
pytest.importorskip("torch")


def check(tmp_path, case, *edits):
    source = GUIDE
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    (tmp_path / "tiny.py").write_text(source, "utf-8")
    return check_here(str(tmp_path / "tiny.py"), case)


def test_it_is_short_and_passes(tmp_path):
    assert len(GUIDE.splitlines()) < 100
    result = check(tmp_path, "linear/plain")
    assert (result.status, result.contract) == ("pass", ())


def test_it_says_what_it_lacks(tmp_path):
    result = check(tmp_path, "sgd/nesterov")
    assert result.status == "unsupported"
    assert "sgd.nesterov" in result.lacks


STATE = "spec.State(to_numpy(self.params), slots=slots)"
MISTAKES = {
    "get_state aliases": (
        "train_step changed params['fc.weight'], which get_state returned: it aliases a live tensor",
        ".numpy().copy()",
        ".numpy()",
    ),
    "set_state aliases": (
        "train_step changed params['fc.weight'], which set_state was given",
        "torch.tensor(state.params[name])",
        "torch.from_numpy(state.params[name])",
    ),
    "no array": ("train_step returned Tensor as output", "output.detach().numpy()", "output.detach()"),
    "no state": ("get_state returned NoneType, not a conformance.spec.State", STATE, "None"),
    "name": (
        "get_state returns param/fc.kernel, which the case does not have; call it param/fc.weight",
        "to_numpy(self.params)",
        "{n.replace('weight', 'kernel'): x for n, x in to_numpy(self.params).items()}",
    ),
    "gradient's name": (
        "a gradient for model.fc.bias, which is no parameter",
        "{name: p.grad for",
        "{'model.' + name: p.grad for",
    ),
    "state's layout": (
        "param/fc.weight is right but for the order of its axes",
        "to_numpy(self.params)",
        "{n: x.T for n, x in to_numpy(self.params).items()}",
    ),
    "gradient's layout": (
        "grad/fc.weight is right but for the order",
        "name: p.grad for",
        "name: p.grad.t() for",
    ),
    "dtype": (
        "param/fc.weight is float64, should be float32",
        "to_numpy(self.params)",
        "to_numpy({n: p.double() for n, p in self.params.items()})",
    ),
    "device": ("on meta, not on cpu; use the device that build is given", "str(output.device)", "'meta'"),
    "weights not set": ("set_state does not stick: get_state then", "p.data = torch", "_ = torch"),
    "ignored argument": ("SGD.momentum has no effect", ", case.optimizer.momentum)", ")"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_laid_at_the_adapters_door(tmp_path, mistake):
    words, *edit = MISTAKES[mistake]
    result = check(tmp_path, "linear/plain", *edit)
    assert result.status in ("fail", "error")
    assert words in result.contract[0]


def test_a_square_weight_that_is_transposed_both_ways(tmp_path):
    there, back = "torch.tensor(state.params[name])", "to_numpy(self.params)"
    edits = there, f"{there}.t()", back, f"{{n: x.T for n, x in {back}.items()}}"
    (problem,) = check(tmp_path, "linear/square", *edits).contract
    assert problem.startswith("the model uses fc.weight transposed")


def test_slots_that_are_read_back_but_never_reach_the_optimizer(tmp_path):
    edits = (
        *("self.sgd.state[p] = {", "self.kept[name] = {"),
        *("self.model = torch", "self.kept = {}\n        self.model = torch"),
        *("self.sgd.state[p])", "self.sgd.state[p] or self.kept[name])"),
    )
    assert "never got its slots" in check(tmp_path, "linear/plain", *edits).contract[0]


def test_a_wrong_formula_is_not(tmp_path):
    result = check(tmp_path, "linear/plain", "case.optimizer.momentum)", "case.optimizer.momentum, 0.3)")
    assert (result.status, result.stage, result.contract) == ("fail", "update", ())
